"""Random requests under random settings, whose replies must equal those of a plain engine bit for bit."""

import random
from collections import Counter

from specserve.engine.messages import join_updates
from specserve.speculation.drafter import Drafter
from tests.support.engines import Rig, audit_blocks, visible


class Vandal(Drafter):
    """Now and then proposes anything at all, end tokens too."""

    def __init__(self, rng):
        self.rng = rng

    def propose(self, candidates, plan):
        for work in candidates:
            while self.rng.random() < 0.2 and plan.extend(work, self.rng.randrange(8), 1.0):
                pass


def random_request(rng, rig, stems):
    def sometimes(**settings):
        return {name: value for name, value in settings.items() if rng.random() < 0.25}

    prompt = rng.choice(stems)[: rng.randint(1, 70)] + [rng.randrange(290) for _ in range(rng.choice([0, 0, 3]))]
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
    )
    max_tokens = rng.randint(0, 45)
    params |= sometimes(min_tokens=rng.randint(0, max_tokens))
    temperature = rng.choice([0, 0, 0.6, 1.2])
    return rig.request(
        prompt, max_tokens=max_tokens, temperature=temperature, seed=rng.randrange(9), logprobs=2, **params
    )


def random_rig(rng, model, other, token_bytes, settings):
    method = rng.choice(["none", "ngram", "draft_model", "draft_model", "auto", "auto"])
    has_drafter = method in ("draft_model", "auto")
    return Rig(
        model,
        drafters=[Vandal(rng)] * (rng.random() < 0.3),
        spec_method=method,
        spec_model=rng.choice([model, model, other]),
        spec_tokens=rng.choice([None, 1, 3, 7, 20]),
        threads=rng.randint(1, 4),
        block_size=rng.choice([8, 16, 32]),
        max_num_seqs=rng.choice([1, 3, 16, 16]),
        max_num_batched_tokens=rng.choice([1, 5, 16, 33, 256]),
        kv_cache_memory_bytes=rng.choice([128, 160, 224, 2048]) * token_bytes * (1 + has_drafter),
        enable_prefix_caching=rng.random() < 0.8,
        **settings,
    )


def check_random_schedules(models, drafters, seeds, make_backend=lambda: None, **settings):
    """`models` maps each folder to a plain engine for it. Returns how often each kind of event occurred."""
    seen = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        model = rng.choice(list(models))
        other = rng.choice([folder for folder in drafters if folder != model])
        token_bytes = sum(cache.spec.bytes_per_token for cache in models[model].engine.verifier.runner.caches)
        rig = random_rig(rng, model, other, token_bytes, settings | {"backend": make_backend()})
        stems = [[rng.randrange(290) for _ in range(period)] * 70 for period in (3, 70)]
        requests = [random_request(rng, rig, stems) for _ in range(10)]
        requests += [rig.intake.request(request.prompt, request.params) for request in requests[:2]]  # cache hits

        unsent, cancelled, updates = requests[::-1], set(), []
        while unsent or not rig.engine.is_idle:
            while unsent and (rig.engine.is_idle or rng.random() < 0.5):
                rig.engine.add(unsent.pop())
            updates += rig.step()
            if rng.random() < 0.01 and (victim := rng.choice(requests)) not in unsent:
                cancelled.add(victim.id)
                rig.engine.cancel({victim.id})
            if rng.random() < 0.01:
                rig.engine.scheduler.pool.forget_prefixes()

        pool = rig.engine.scheduler.pool
        audit_blocks(rig.engine.scheduler)
        assert pool.num_free + pool.num_cached == pool.num_blocks, f"schedule {seed} leaked"
        kept = [request for request in requests if request.id not in cancelled]
        for request, replies in zip(kept, join_updates(kept, updates), strict=True):
            models[model].engine.scheduler.pool.forget_prefixes()
            (expected,) = models[model].run([request])
            assert [*map(visible, replies)] == [*map(visible, expected)], f"schedule {seed}, {request.params}"

        totals = rig.stats()
        seen.update(
            accepted=totals.accepted_tokens,
            rejected=totals.draft_tokens - totals.accepted_tokens,
            cached=totals.cached_prompt_tokens,
            preempted=totals.preemptions,
            cancelled=len(cancelled),
        )
    return seen
