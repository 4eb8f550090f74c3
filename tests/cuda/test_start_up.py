"""Choosing the device, and fitting into its memory."""

from types import SimpleNamespace

import pytest
import torch

from specserve import LLM, ConfigError
from specserve.cli.common import read_settings
from specserve.config.engine import EngineConfig
from specserve.startup import memory
from specserve.startup.devices import choose_kernels
from specserve.startup.model_plan import ModelPlan
from specserve_eval.fingerprint import identify
from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.ops import Memory
from tests import ON_GPU
from tests.cuda.devices import gpu_backend
from tests.support.engines import TINY_KV_BYTES, Rig

pytestmark = pytest.mark.skipif(ON_GPU, reason="it makes up its cards")
MIB = 1 << 20


def pretend(monkeypatch, architecture):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(CudaDevice, "current", lambda: CudaDevice("Made up", architecture, 1, 1, torch.device("cpu")))


def test_auto_takes_a_gpu_that_it_can_use_and_names_one_that_it_cannot(tiny, monkeypatch):
    assert choose_kernels(EngineConfig(tiny)).device == "cpu"
    with pytest.raises(ConfigError, match=r"device is cuda, but torch .* sees no GPU"):
        LLM(tiny, device="CUDA")
    pretend(monkeypatch, 86)
    assert choose_kernels(EngineConfig(tiny)) == ("cuda", "sm_86", False)
    assert choose_kernels(EngineConfig(tiny, device="cpu")).device == "cpu"
    with pytest.raises(ConfigError, match="Triton cannot start"):
        LLM(tiny)
    pretend(monkeypatch, 75)
    with pytest.raises(ConfigError, match=r"Made up is sm_75, .* set device to cpu"):
        LLM(tiny)


@pytest.mark.parametrize(
    ("quantization", "architecture", "expected"),
    [("fp8", 90, "fp8 on cuda"), ("fp8", 80, "none"), ("int8", 90, "none"), (None, 90, "none")],
)
def test_the_gate_knows_how_a_card_quantizes_activations(tiny, monkeypatch, quantization, architecture, expected):
    pretend(monkeypatch, architecture)
    config = EngineConfig(tiny, quantization=quantization)
    identity = identify(config, ModelPlan.for_target(config))
    assert (identity.backend, identity.parts["activation_quantization"]) == (f"cuda sm_{architecture}", expected)


@pytest.fixture
def on_card(tiny, monkeypatch):
    """Starts an engine on a GPU of 100 MiB, whose kernels do nothing."""
    monkeypatch.setattr(memory, "GPU_RESERVE", MIB)

    def start(free=100, **settings):
        backend = gpu_backend()
        backend.gpu.memory, backend.gpu.launch = Memory(free * MIB, 100 * MIB), lambda *_, **__: None
        before = backend.memory().free
        rig = Rig(tiny, backend, max_num_batched_tokens=64, **settings)
        return SimpleNamespace(limits=rig.engine.info.limits, used=(before - backend.memory().free) / MIB)

    return start


@pytest.mark.parametrize(("share", "free", "expected"), [(0.2, 100, 20), (0.3, 100, 30), (0.9, 29, 29)])
def test_the_pool_takes_what_the_measured_peak_leaves_of_the_share(on_card, share, free, expected):
    assert expected - 1.5 < on_card(free, gpu_memory_utilization=share).used <= expected - 1


def test_a_stated_size_of_the_pool_beats_the_share(on_card):
    limits = on_card(gpu_memory_utilization=0.01, kv_cache_memory_bytes=MIB).limits
    assert limits.num_blocks * limits.block_size == MIB // TINY_KV_BYTES


def test_a_share_that_is_too_small_is_refused_by_name(on_card):
    with pytest.raises(ConfigError, match=r"weights and buffers need .* within gpu_memory_utilization 0\.015"):
        on_card(gpu_memory_utilization=0.015)


@pytest.mark.parametrize("preset", ["a10g", "a100", "h100"])
def test_presets_ask_for_a_gpu(preset):
    assert read_settings({"model": "any", "config": preset})[0].device == "cuda"
