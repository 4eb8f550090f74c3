"""Both kinds of collectives against plain torch. The ranks are threads here, each with its own backend."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial, reduce

import pytest
import torch

from specserve.distributed.process_group import ProcessGroupCollectives
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.cpu.collectives import new_shared_memory

TIMEOUT = timedelta(seconds=20)
# 300 rows take several slots of shared memory and both stages of the process group's sum. Neither divides a row.
WIDTH, ROW_COUNTS = 756, (3, 0, 300, 1, 87)


@pytest.fixture
def memory():
    yield (descriptor := new_shared_memory())
    os.close(descriptor)


@pytest.fixture(params=["shared-memory", "gloo"])
def on_ranks(request, memory, tmp_path):
    """Runs `act(backend, collectives, rank)` on so many ranks at once."""

    def run_one(act, size, rank):
        backend = CpuBackend(1 + rank % 2)
        if request.param == "gloo":
            return act(backend, ProcessGroupCollectives(backend, str(tmp_path / "ranks"), rank, size, TIMEOUT), rank)
        return act(backend, backend.collectives(memory, rank, size, {}, TIMEOUT), rank)

    def run(size, act):
        with ThreadPoolExecutor(size) as threads:
            return list(threads.map(partial(run_one, act, size), range(size)))

    return run


def random_rows(*shape):
    """Of many magnitudes, so that the order of a sum shows."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator) * 10 ** (4 * torch.rand(shape, generator=generator))


def replay_on_each_count(backend, op, source, before):
    """Records `op(x, out)` once. Returns the whole of `out` after each replay, which starts from `before`."""
    index, results = backend.index(len(source)), []
    x, out = backend.activations(index, source.shape[1]), backend.activations(index, before.shape[1])
    replay = backend.capture(partial(op, x, out), index)
    for count in ROW_COUNTS:
        index.set(range(count))
        x.data.copy_(source)
        out.data.copy_(before)
        replay()
        results.append(out.data.clone())
    return results


def assert_live_rows_are(expected, before, results_by_rank):
    for results in results_by_rank:
        for count, result in zip(ROW_COUNTS, results, strict=True):
            assert torch.equal(result, torch.cat([expected[:count], before[count:]]))


@pytest.mark.parametrize(("size", "accumulate"), [(2, True), (3, False), (4, True)])
def test_a_sum_is_in_rank_order_on_every_rank_and_in_any_batch(on_ranks, size, accumulate):
    before, *addends = random_rows(1 + size, 300, WIDTH)
    total = reduce(torch.add, addends)
    assert size == 2 or not torch.equal(total, reduce(torch.add, addends[::-1]))

    def act(backend, collectives, rank):
        op = partial(collectives.all_reduce, accumulate=accumulate)
        return replay_on_each_count(backend, op, addends[rank], before)

    assert_live_rows_are(before + total if accumulate else total, before, on_ranks(size, act))


@pytest.mark.parametrize(
    ("size", "pairs", "padding", "accumulate"), [(2, 1, 0, True), (3, 4, 0, False), (3, 1, 800, False)]
)
def test_a_gather_sets_the_shards_side_by_side(on_ranks, size, pairs, padding, accumulate):
    shards, width = random_rows(size, 300, WIDTH), size * WIDTH - padding
    before = random_rows(300, width)
    whole = torch.cat([shard.view(300, pairs, -1) for shard in shards], dim=2).flatten(1)[:, :width]

    def act(backend, collectives, rank):
        op = partial(collectives.all_gather, pairs=pairs, accumulate=accumulate)
        return replay_on_each_count(backend, op, shards[rank], before)

    assert_live_rows_are(before + whole if accumulate else whole, before, on_ranks(size, act))


def test_integers_pass_unchanged_to_and_from_a_late_rank(on_ranks):
    numbers = torch.randint(-(2**62), 2**62, (3, 2, 20_000), generator=torch.Generator().manual_seed(0))
    numbers[:, 0, :2] = torch.tensor([1, -1])  # as floats, a subnormal and a NaN

    def act(backend, collectives, rank):
        own = numbers[rank].clone()
        time.sleep(0.07 * (rank == 1))  # the others fall asleep
        stacked = collectives.stack(own)
        collectives.broadcast(own)
        return stacked, own

    for stacked, own in on_ranks(3, act):
        assert torch.equal(stacked, numbers)
        assert torch.equal(own, numbers[0])


@pytest.mark.parametrize(
    ("seconds", "message"), [(20, "rank 1 has ended"), (0.05, "rank 1 has not answered for 0.05 s")]
)
def test_a_recorded_pass_raises_if_a_rank_ends_or_stalls(memory, seconds, message):
    backend, (ours, theirs) = CpuBackend(1), socket.socketpair()
    collectives = backend.collectives(memory, 0, 2, {1: ours.fileno()}, timedelta(seconds=seconds))
    rows = backend.activations(index := backend.index(1), 8)
    index.set([0])
    replay = backend.capture(lambda: [collectives.all_reduce(rows, rows) for _ in range(1000)])
    with ours, theirs, ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(replay)
        time.sleep(0.02)
        if "ended" in message:
            theirs.close()
        with pytest.raises(RuntimeError, match=message):
            waiting.result(timeout=10)  # only the first of its collectives may wait
        with pytest.raises(RuntimeError, match=message):
            collectives.broadcast(rows.data)
