import pytest

from specserve.kv_cache.block_pool import BlockPool
from tests.support.engines import TINY_KV_BYTES, Rig, audit_blocks, visible
from tests.support.tiny_models import save_tiny_model

PROMPT = list(range(10, 110))
LONG = {"max_tokens": 50, "ignore_eos": True}


def test_the_cache_gives_up_continuations_before_prefixes_and_old_before_new():
    pool = BlockPool(4)
    old, new = [[pool.allocate(), pool.allocate()] for _ in range(2)]
    for block, digest in zip(old + new, [b"a", b"ab", b"c", b"cd"], strict=True):
        pool.publish(block, (0, digest))
    pool.release(old)
    pool.release(new)
    assert pool.allocate() == old[1]
    assert [pool.find((0, b"a")), pool.find((0, b"ab"))] == [old[0], None]
    assert [pool.allocate(), pool.allocate()] == [old[0], new[1]]


@pytest.mark.parametrize("caching", [True, False])
def test_a_repeated_prompt_hits_the_cache_only_if_it_is_on(tiny, caching):
    rig = Rig(tiny, enable_prefix_caching=caching)
    assert [rig.one(PROMPT).num_cached for _ in range(2)] == [0, 96 * caching]
    assert rig.one(PROMPT[:96]).num_cached == 80 * caching  # the last token is run for its logits
    assert rig.one([9, *PROMPT[1:]]).num_cached == 0  # equal blocks after another start


def test_a_reply_is_cached_for_the_next_turn(tiny):
    rig = Rig(tiny, spec_model=tiny, spec_tokens=4)
    assert rig.one(PROMPT + rig.one(PROMPT, **LONG).tokens).num_cached == 144


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("scored", [None, 1])
def test_choices_share_the_prompts_blocks(tiny, caching, scored):
    rig = Rig(tiny, spec_method="none", enable_prefix_caching=caching)
    rig.engine.add(rig.request(PROMPT, n=4, temperature=1, prompt_logprobs=scored, **LONG))
    updates = rig.step() + rig.step()
    running = rig.engine.scheduler.running
    assert len(running) == 4
    assert len({block for row in running.rows for block in rig.engine.scheduler.kv_cache.full.held(row)}) == 6 + 4
    assert rig.stats().computed_tokens == 100 + 1 + 3 * 4
    assert [len(update.prompt_scores) for update in updates if update.prompt_scores] == [100] * (4 if scored else 0)


def test_decoding_goes_on_beside_a_long_prompt(tiny):
    rig = Rig(tiny, spec_method="none", max_num_batched_tokens=16)
    short = rig.request([5], **LONG)
    rig.engine.add(short)
    rig.engine.add(rig.request(PROMPT))
    for number in range(1, 7):
        assert [update.request_id for update in rig.step()] == [short.id]
        assert rig.stats().computed_tokens == 16 * number


def test_warm_requests_do_not_overtake_a_cold_one(tiny):
    """It starts in the step after those that came before it have ended."""
    rig = Rig(tiny, spec_method="none", max_num_seqs=1)
    warm = {"max_tokens": 3, "ignore_eos": True}
    rig.one(PROMPT, **warm)
    rig.engine.add(rig.request(PROMPT, **warm))
    rig.engine.add(cold := rig.request(PROMPT[::-1]))
    for _ in range(3 + 1):
        rig.engine.add(rig.request(PROMPT, **warm))
        updates = rig.step()
    assert [update.request_id for update in updates] == [cold.id]


@pytest.mark.parametrize(("steps", "slots"), [(2, 1), (1, 2), (9, 2)], ids=["queued", "prefilling", "decoding"])
def test_cancelling_frees_the_blocks_and_spares_the_others(tiny, steps, slots):
    rig = Rig(tiny, max_num_seqs=slots, max_num_batched_tokens=32)
    survivor, victim = rig.request([5, 6], **LONG), rig.request(PROMPT, n=2, **LONG)
    rig.engine.add(survivor)
    rig.engine.add(victim)
    updates = [update for _ in range(steps) for update in rig.step() if update.request_id == survivor.id]
    rig.engine.cancel({victim.id, "unknown"})
    audit_blocks(rig.engine.scheduler)
    assert (rig.stats().running, rig.stats().waiting) == (1, 0)
    while not rig.engine.is_idle:
        updates += rig.step()
    assert [token for update in updates for token in update.tokens] == rig.cold([5, 6], **LONG).tokens
    assert rig.stats().kv_usage == 0


def test_a_request_may_fill_the_whole_pool(tiny):
    rig = Rig(tiny, spec_tokens=8, kv_cache_memory_bytes=128 * TINY_KV_BYTES)
    assert len(rig.one(PROMPT, max_tokens=None, ignore_eos=True).tokens) == 28


def test_long_prompts_are_scored_in_slices_within_a_tight_pool(tmp_path):
    model = save_tiny_model(tmp_path, max_position_embeddings=4096)
    rig = Rig(model, max_num_batched_tokens=4096, kv_cache_memory_bytes=4096 * TINY_KV_BYTES)
    prompts = [[(7 * place * place + start) % 290 for place in range(4000)] for start in range(8)]
    replies = rig.run([rig.request(prompt, max_tokens=0, prompt_logprobs=5) for prompt in prompts])
    assert len(rig.engine.runner.model_runner._heads[0][1].data) == rig.engine.runner.backend.max_num_logits
    for prompt, (reply,) in zip(prompts, replies, strict=True):
        assert [score and score.token for score in reply.prompt_scores] == [None, *prompt[1:]]
    assert visible(rig.one(prompts[-1], max_tokens=0, prompt_logprobs=5)) == visible(replies[-1][0])


def test_a_step_cannot_be_changed_and_later_steps_leave_it_alone(tiny):
    rig = Rig(tiny)
    rig.engine.add(rig.request(PROMPT, **LONG))
    rig.engine.schedule()
    step = rig.engine.scheduled
    for _ in range(3):
        rig.step()
    assert (step.positions.tolist(), step.lengths.tolist(), step.update.new_requests[0].tokens) == ([0], [100], PROMPT)
    with pytest.raises(ValueError, match="read-only"):
        step.num_tokens[0] = 1
    with pytest.raises(AttributeError):
        step.num_decodes = 1


def test_slots_for_drafts_are_given_back_before_anyone_waits_or_is_preempted(tiny):
    rig = Rig(tiny, spec_tokens=32, kv_cache_memory_bytes=256 * TINY_KV_BYTES)
    rig.engine.add(rig.request([5], **LONG))
    rig.step(), rig.step()
    assert (len(rig.engine.scheduler.kv_cache.full.held(0)), rig.stats().kv_usage) == (5, 1 / 16)
    rig.engine.add(rig.request([7] * 200, max_tokens=3))
    rig.step()
    assert (rig.stats().running, rig.stats().preemptions) == (2, 0)
