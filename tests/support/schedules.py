"""Random requests under random settings, whose replies must equal those of a plain engine bit for bit."""

import random
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from specserve import Drafter, StructuredOutputsParams
from specserve.config.engine import EngineConfig
from specserve.engine.messages import join_updates
from specserve.engine.output_processor import sampling_key
from specserve.models.checkpoint import Checkpoint
from specserve.scheduler.output import BatchUpdate
from specserve.startup.drafter_choice import plan_named_drafter
from specserve.startup.head_plans import MtpPlan
from specserve.startup.model_plan import ModelPlan
from tests.support.engines import Rig, audit_blocks, preempt, state_slots, visible

CONSTRAINTS = [
    {"structured_outputs": StructuredOutputsParams(regex="([a-z]{1,3} quick (brown|blue) é)+")},
    {
        "structured_outputs": StructuredOutputsParams(
            json={"items": {"enum": ["lazy dog", 1]}, "type": "array", "minItems": 5}
        )
    },
    {"allowed_token_ids": [2, 70, 71, 72], "bad_words": ["de", "fff"]},
]


class Workload(NamedTuple):
    requests: int = 10
    longest_prompt: int = 70
    longest_reply: int = 45


USUAL = Workload()


class Vandal(Drafter):
    """Proposes trees of any shape and any tokens, end tokens too. The true reply often hides on a minor branch."""

    def __init__(self, rng, replies):
        self.rng, self.replies = rng, replies

    def propose(self, drafts):
        rng = self.rng
        for draft in drafts:
            truth = self.replies.get(draft.key.rule.key, [])[len(draft.tokens) - draft.prompt_length :]
            guesses, right = [None], None
            for _ in range(rng.choice([0, 3, 12, 40])):
                if truth and rng.random() < 0.4 and (guess := draft.add(truth[0], right, rng.uniform(0.2, 0.9))):
                    truth, right = truth[1:], guess
                else:
                    guess = draft.add(rng.randrange(8), rng.choice([*guesses, right]), rng.choice([0.4, 0.9, 1, 7]))
                guesses.append(guess)


def random_request(rng, rig, stems, workload=USUAL):
    def sometimes(**settings):
        return {name: value for name, value in settings.items() if rng.random() < 0.25}

    prompt = rng.choice(stems)[: rng.randint(1, workload.longest_prompt)]
    prompt += [rng.randrange(290) for _ in range(rng.choice([0, 0, 3]))]
    params = sometimes(
        n=rng.randint(2, 3),
        top_k=rng.choice([2, 40]),
        top_p=0.8,
        min_p=0.05,
        repetition_penalty=1.3,
        frequency_penalty=rng.choice([-0.8, 0.5]),
        presence_penalty=0.7,
        logit_bias={2: 4.0, prompt[0]: 3.0},
        stop=["e", "he "],
        stop_token_ids=[rng.randrange(290) for _ in range(9)],
        ignore_eos=True,
        prompt_logprobs=rng.randint(0, 2),
        max_spec_tokens=rng.choice([0, 2, 9]),
        **rng.choice(CONSTRAINTS),
    )
    max_tokens = rng.randint(0, workload.longest_reply)
    params |= sometimes(min_tokens=rng.randint(0, max_tokens))
    temperature = rng.choice([0, 0, 0.6, 1.2])
    return rig.request(
        prompt, max_tokens=max_tokens, temperature=temperature, seed=rng.randrange(9), logprobs=2, **params
    )


OWN_MTP = "its own MTP layer"  # among the drafters to choose from


def random_rig(rng, model, drafters, vandal, tight, settings):
    checkpoint = Checkpoint(model)
    is_hybrid = bool(checkpoint.model_config.recurrent_layers)
    method = rng.choice(["none", "ngram", "draft_model", "auto", "auto", "auto", "auto", "self"])
    if method == "self" and (settings.get("quantization") or checkpoint.format or is_hybrid):
        method = "auto"
    drafters = drafters if is_hybrid else [model, *drafters]
    spec_model = None if method == "self" else rng.choice(drafters)
    if spec_model == OWN_MTP:
        method, spec_model = rng.choice(["auto", "auto", "mtp"]), None
    settings |= {"spec_method": method, "spec_model": spec_model}
    config = EngineConfig(model, **{name: value for name, value in settings.items() if name != "backend"})
    target = ModelPlan.for_target(config)
    drafter = MtpPlan(config, target) if method == "auto" and not spec_model else plan_named_drafter(config, target)
    token_bytes = target.kv_bytes_per_token() * target.ranks + (drafter.kv_bytes_per_token() if drafter else 0)
    token_bytes *= 1 + (target.windows.num_groups if target.windows else 0)
    num_states = rng.choice([2, 4, 7, 40]) if is_hybrid else 0
    with state_slots(num_states):
        rig = Rig(
            model,
            drafters=[vandal] * (rng.random() < 0.5),
            spec_tokens=rng.choice([None, None, None, None, 1, 3, 7, 20]),
            threads=rng.randint(1, 4),
            block_size=rng.choice([8, 16, 32]),
            max_num_seqs=16 if tight else rng.choice([1, 3, 16, 16]),
            max_num_batched_tokens=rng.choice([1, 5, 16, 33, 256]),
            kv_cache_memory_bytes=rng.choice([128] if tight else [128, 160, 224, 2048]) * token_bytes + num_states,
            enable_prefix_caching=rng.random() < 0.8,
            scheduling_policy=rng.choice(["fcfs", "fair", "priority"]),
            enable_chunked_prefill=rng.random() < 0.85,
            swap_space=rng.choice([1e-2] if tight else [0, 2e-5, 1e-2]),
            **settings,
        )
    if swap := rig.engine.scheduler.kv_cache.swap:
        rig.engine.scheduler.kv_cache.swap = replace(swap, fixed_cost=0, block_cost=0)
    return rig.with_free_tokens() if rng.random() < 0.8 else rig


def _resume(rig, request, updates):
    """As after a crash, with nothing but the committed tokens. Returns how many those are."""
    choices = request.choices
    for update in (update for update in updates if update.request_id == request.id):
        choices[update.index] += update.tokens
        if update.finish_reason:
            del choices[update.index]
    rig.engine.cancel({request.id})
    rig.engine.add(replace(request, resumed=choices))
    return sum(map(len, choices.values()))


def _preempt_one(rng, rig):
    scheduler = rig.engine.scheduler
    if scheduler.running and rig.engine._in_flight is None:
        preempt(scheduler, rng.choice(scheduler.running.rows.tolist()))
    scheduler._must_drain = rng.random() < 0.5


def check_random_schedules(
    models, drafters, seeds, make_backend=lambda: None, tight=False, workload=USUAL, swaps=(), **settings
):
    """`models` maps each folder to a plain engine for it. Returns how often each kind of event occurred.

    `tight` asks for a small pool with swap space, many requests at once, and preemptions at random.
    `swaps` has (folder, method) for drafters that replace the running one at random steps.
    """
    seen = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        model = rng.choice(list(models))
        vandal = Vandal(rng, {})
        rig = random_rig(rng, model, drafters, vandal, tight, settings | {"backend": make_backend()})
        if swaps:  # so that each drafter gets to guess in its few steps
            rig.with_free_tokens()
        moved = rig.count_moves()
        stems = [[rng.randrange(290) for _ in range(period)] * 70 for period in (3, 70)]
        plain = models[model]  # its input processor has tried the grammars already
        requests = [
            replace(random_request(rng, plain, stems, workload), priority=rng.randint(-1, 1))
            for _ in range(workload.requests)
        ]
        requests += [replace(request, id=f"{request.id}-again", priority=0) for request in requests[:2]]  # cache hits
        expected = {}
        for number, request in enumerate(requests):
            models[model].engine.reset_prefix_cache()
            (expected[request.id],) = models[model].run([request])
            for reply in expected[request.id]:
                vandal.replies[sampling_key(request, reply.index)] = reply.tokens
            if rng.random() < 0.3:
                requests[number] = replace(request, prediction=[t for t in reply.tokens if rng.random() < 0.9])

        unsent, cancelled, updates = requests[::-1], set(), []
        while unsent or not rig.engine.is_idle:
            while unsent and (rig.engine.is_idle or rng.random() < 0.5):
                rig.engine.add(unsent.pop())
            updates += rig.step()
            if swaps and rig.swapper._config.speculation.method != "none" and rng.random() < 0.06:
                updates += rig.engine.drain()
                if rng.random() < 0.5:
                    _preempt_one(rng, rig)
                    rig.engine.runner.update(BatchUpdate(cache_ops=rig.engine.scheduler.kv_cache.take_ops()))
                rig.swap_drafter(*rng.choice(swaps))
                seen.update(swaps=1, swaps_while_swapped_out=bool(rig.engine.runner.model_runner.pool._saved))
            if tight and rng.random() < 0.1:
                _preempt_one(rng, rig)
            if rng.random() < 0.01 and (victim := rng.choice(requests)) not in unsent:
                cancelled.add(victim.id)
                rig.engine.cancel({victim.id})
            if rng.random() < 0.01 and (victim := rng.choice(requests)) not in unsent and victim.id not in cancelled:
                seen["resumed"] += _resume(rig, victim, updates)
            if rng.random() < 0.01:
                rig.engine.reset_prefix_cache()

        pool = rig.engine.scheduler.kv_cache.pool
        audit_blocks(rig.engine.scheduler)
        assert not rig.engine.runner.model_runner.pool._saved
        assert pool.num_available == pool.num_blocks, f"schedule {seed} leaked"
        kept = [request for request in requests if request.id not in cancelled]
        for request, replies in zip(kept, join_updates(kept, updates), strict=True):
            assert [*map(visible, replies)] == [*map(visible, expected[request.id])], (
                f"schedule {seed}, {request.params}"
            )

        totals = rig.stats()
        seen.update(
            accepted=totals.accepted_tokens,
            rejected=totals.draft_tokens - totals.accepted_tokens,
            cached=totals.cached_prompt_tokens,
            preempted=totals.preemptions,
            cancelled=len(cancelled),
            moved=len(moved),
            swapped=totals.swapped_in_tokens,
        )
        seen.update(drafter for drafter, _ in totals.drafted.elements())
    return seen
