"""Adapters on the GPU's kernels."""

import pytest

from tests import ON_GPU
from tests.cuda.devices import gpu_backend
from tests.lora.conftest import TOKENS, logprobs, with_lora
from tests.support.adapters import peft_logprobs, save_adapter
from tests.support.engines import Rig, visible
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.usefixtures("untimed_start")


@pytest.mark.parametrize(("dtype", "limit"), [("bfloat16", 0.05), *[("float32", 1e-4)] * ON_GPU])
@pytest.mark.slow
def test_adapters_agree_with_peft_and_keep_their_bits_in_one_batch(tmp_path, dtype, limit):
    model = save_tiny_model(tmp_path / "model", num_hidden_layers=1)
    adapters = {name: save_adapter(model, tmp_path / name, rank, r=rank) for name, rank in [("a", 4), ("b", 20)]}
    limits = {"max_num_batched_tokens": 32, "max_model_len": 128, "kv_cache_memory_bytes": 1 << 20}
    rig, tokens = Rig(model, gpu_backend(), lora_modules=adapters, dtype=dtype, **limits), TOKENS[: 70 if ON_GPU else 9]
    assert (logprobs(rig, "b", tokens) - peft_logprobs(model, adapters["b"], tokens)).abs().mean() < limit

    def replies(names):
        requests = [with_lora(rig, name, tokens, max_tokens=2, logprobs=0, ignore_eos=True) for name in names]
        return [visible(reply) for (reply,) in rig.run(requests)]

    together = replies(["a", None, "b"])
    assert together == [*replies(["a"]), *replies([None]), *replies(["b"])]
    assert together[0] != together[1] != together[2]
