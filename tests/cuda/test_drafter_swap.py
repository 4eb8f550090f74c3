"""A new drafter on the GPU's kernels, with graphs and overlap."""

import pytest

from specserve import ConfigError
from specserve.engine.messages import join_updates
from specserve.startup.memory import GPU_RESERVE
from tests import ON_GPU
from tests.cuda.devices import gpu_backend
from tests.support.engines import Rig, visible

PROMPT, REPLY = [20, 31, 42, 53, 64], {"max_tokens": 6, "logprobs": 1, "ignore_eos": True}
SMALL = {"max_num_batched_tokens": 16, "max_model_len": 64, "kv_cache_memory_bytes": 1 << 20, "spec_tokens": 1}

pytestmark = [pytest.mark.usefixtures("untimed_start"), pytest.mark.slow]


def test_a_head_joins_a_reply_while_a_step_is_in_flight(tiny, tiny_heads):
    expected = Rig(tiny, gpu_backend(), spec_method="none", **SMALL).one(PROMPT, **REPLY)
    rig = Rig(tiny, gpu_backend(), **SMALL)
    rig.engine.add(request := rig.request(PROMPT, **REPLY))
    updates = [*rig.step(), *rig.step()]
    assert rig.engine._in_flight
    updates += rig.swap_drafter(tiny_heads[0])
    while not rig.engine.is_idle:
        updates += rig.step()
    assert visible(join_updates([request], updates)[0][0]) == visible(expected)
    assert rig.stats().drafted["eagle3", 0]


@pytest.mark.skipif(ON_GPU, reason="it sets the interpreter's free memory")
def test_a_head_needs_free_memory_or_that_of_the_head_that_it_replaces(tiny, tiny_heads):
    def leave_free(size):
        gpu.memory = gpu.memory._replace(free=gpu.memory.free - backend.memory().free + GPU_RESERVE + size)

    gpu = (backend := gpu_backend()).gpu
    rig = Rig(tiny, backend, **SMALL | {"kv_cache_memory_bytes": 8 << 20})  # the head's cache is as large
    leave_free(2 << 20)
    with pytest.raises(ConfigError, match="of memory with its cache"):
        rig.swap_drafter(tiny_heads[0])
    leave_free(11 << 20)
    rig.swap_drafter(tiny_heads[0])
    free = backend.memory().free
    assert free < GPU_RESERVE + (3 << 20)
    rig.swap_drafter(tiny_heads[0])
    assert backend.memory().free == free
