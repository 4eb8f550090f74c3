"""Who waits for whom, counted in steps and tokens."""

from dataclasses import replace
from itertools import count

import pytest

from specserve.scheduler.policy import AGEING_PERIOD
from tests.support.engines import TINY_KV_BYTES, Rig, visible
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)


class Desk(Rig):
    def __init__(self, model, policy, **settings):
        super().__init__(model, spec_method="none", scheduling_policy=policy, **settings)
        self.ended, self._numbers = [], count()

    def send(self, prompt, reply, priority=0):
        number = next(self._numbers)
        tokens = [3 + number % 250, 3 + number // 250, *[9] * (prompt - 2)]
        self.engine.add(request := replace(self.request(tokens, max_tokens=reply, ignore_eos=True), priority=priority))
        return request.id

    def work(self, steps):
        for _ in range(steps):
            self.ended += [update.request_id for update in self.step() if update.finish_reason]

    def tokens_until(self, request_id):
        before = self.stats().computed_tokens
        while request_id not in self.ended:
            self.work(1)
        return self.stats().computed_tokens - before


def test_a_short_request_does_not_wait_for_a_long_prompt_which_still_moves(model):
    rows = {}
    for policy, chunked in (("fair", True), ("fcfs", False)):
        desk = Desk(model, policy, enable_chunked_prefill=chunked)
        desk.send(4000, 1)
        desk.work(1)
        rows[policy] = desk.tokens_until(desk.send(20, 10))
    assert rows == {"fair": 20 + 9 + 10 * 12, "fcfs": 4000 - 256 + 20 + 9}


@pytest.mark.parametrize(("policy", "length", "priority"), [("fair", 800, 0), ("priority", 3000, -1)])
def test_a_shared_prefix_does_not_make_a_request_wait_for_one_of_worse_rank(model, policy, length, priority):
    def steps_to_answer(first_token):
        desk = Desk(model, policy)
        desk.send(20, 600)
        desk.engine.add(desk.request([7] * 3000, max_tokens=1))
        desk.work(2)
        request = replace(desk.request([first_token] + [7] * length, max_tokens=1), priority=priority)
        desk.engine.add(request)
        return next(steps for steps in count(1) if desk.work(1) or request.id in desk.ended)

    assert steps_to_answer(first_token=7) <= steps_to_answer(first_token=8) < 20


def test_long_replies_make_room_for_a_short_request_and_all_end(model):
    desk = Desk(model, "fair", max_num_seqs=2)
    long = [desk.send(20, 600) for _ in range(2)]
    desk.work(200)
    assert desk.tokens_until(desk.send(20, 10)) <= 20 + 9 + 10 + 16  # the long ones take turns, for up to a block
    long.append(desk.send(20, 600))
    assert sum(map(desk.tokens_until, long)) < 1.1 * (2 * 400 + 620)


@pytest.mark.parametrize(
    ("policy", "prompt", "priority"), [("fair", 2000, 0), ("priority", 20, 7), ("priority", 2000, 7)]
)
def test_nobody_starves_under_an_endless_stream_of_better_requests(model, policy, prompt, priority):
    desk = Desk(model, policy, max_num_seqs=2, max_num_batched_tokens=64)
    unlucky = desk.send(prompt, 40, priority)
    for _ in range(AGEING_PERIOD * 3 + 2000 // 12 + 150):
        desk.send(60, 2, -1)
        desk.send(60, 2, -1)
        desk.work(1)
    assert unlucky in desk.ended


def test_slots_are_kept_for_high_priority_which_also_takes_blocks_from_low(model):
    desk = Desk(model, "priority", max_num_seqs=4, kv_cache_memory_bytes=512 * TINY_KV_BYTES)
    for _ in range(5):
        desk.send(100, 100)
    desk.work(20)
    assert (desk.stats().running, desk.stats().waiting) == (3, 2)
    for prompt, preemptions in ((20, 0), (200, 1)):
        urgent = desk.send(prompt, 1, -1)
        desk.work(1)
        assert (desk.ended[-1], desk.stats().preemptions) == (urgent, preemptions)


def test_steps_stay_short_while_urgent_requests_are_about(model):
    desk = Desk(model, "priority")
    desk.tokens_until(desk.send(20, 1, -1))
    desk.send(4000, 1)
    desk.work(2)
    assert desk.stats().computed_tokens == 20 + 2 * 48


def test_a_prompt_takes_its_blocks_chunk_by_chunk(model):
    desk = Desk(model, "fair")
    desk.send(4000, 1)
    desk.work(2)
    assert (len(desk.engine.scheduler.kv_cache.full.held(0)), desk.stats().kv_fill) == (32, 1)


def test_swapping_saves_tokens_only_where_it_is_cheaper_and_changes_no_bit(model):
    def run(block_cost=None):
        rig = Rig(
            model, spec_method="none", kv_cache_memory_bytes=640 * TINY_KV_BYTES, swap_space=0.01 * bool(block_cost)
        )
        cache = rig.engine.scheduler.kv_cache
        cache.swap = cache.swap and replace(cache.swap, fixed_cost=0.01, block_cost=block_cost, token_cost=0.001)
        replies = rig.run(
            [rig.request([token] * 150, max_tokens=300, ignore_eos=True, logprobs=0) for token in (5, 6, 7)]
        )
        assert cache.num_swapped_blocks == 0
        return [visible(reply) for (reply,) in replies], rig.stats()

    (expected, recomputing), (replies, swapping) = run(), run(block_cost=0.01)
    assert replies == expected
    assert recomputing.computed_tokens - swapping.computed_tokens == pytest.approx(swapping.swapped_in_tokens, abs=3)
    assert swapping.swapped_in_tokens > 200
    assert run(block_cost=0.016)[1].swapped_in_tokens == 0
