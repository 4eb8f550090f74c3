"""The served layers on the backend for whole windows: against transformers, and with scales folded into them."""

import re
from functools import cache
from itertools import groupby

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from specserve.models.checkpoint import Checkpoint
from specserve.models.layer_shape import OUTPUT, VALUE
from specserve_quant.layer import CalibrationLayer
from specserve_quant.layer_weights import WorkingCopyLoader
from specserve_quant.scale_sources import scale_sources
from specserve_quant.source_model import SourceModel
from tests.support.families import FAMILIES, save_family
from tests.support.shrunk import CONFIGS, save_shrunk
from tests.support.tiny_models import save_tiny_model

LENGTH = 80  # longer than the sliding windows, and than a chunk of a recurrent layer
TOKENS = torch.randint(3, 200, (3, LENGTH), generator=torch.Generator().manual_seed(0))
DENSE_FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 37},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
}
EACH_FAMILY = pytest.mark.parametrize("family", [*DENSE_FAMILIES, *FAMILIES, *CONFIGS])


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    @cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        if family in DENSE_FAMILIES:
            save_tiny_model(folder, family, torch.float32, **DENSE_FAMILIES[family])
        else:
            (save_family if family in FAMILIES else save_shrunk)(folder, family)
        checkpoint = Checkpoint(str(folder))
        return SourceModel(checkpoint.tensors, checkpoint.model_config, checkpoint.naming, LENGTH, "cpu")

    return make


def layers_of(source):
    return [CalibrationLayer(source, index) for index in range(len(source.config.layers))]


def without_expert(name):
    return re.sub(r"\d+", "", name)


def logprobs(source, layers):
    stream, caches = source.embed(TOKENS).to(source.ops.device), {}
    for layer in layers:
        given, borrowed = stream.clone(), None if layer.kv_lender is None else caches[layer.kv_lender].data
        output_inputs, caches[layer.index] = layer.mix(given, borrowed)
        result = layer.finish(TOKENS, layer.after_mlp(layer.add_mixer_output(output_inputs, given)))
        assert stream.is_meta or torch.equal(given, stream)
        stream = result
    return source.logprobs(stream.flatten(0, 1))


@EACH_FAMILY
@torch.no_grad()
def test_the_model_is_that_of_transformers(source_of, family):
    source = source_of(family)
    kind = AutoModelForImageTextToText if "text_config" in CONFIGS.get(family, ()) else AutoModelForCausalLM
    expected = kind.from_pretrained(source.tensors.folder, dtype=torch.float32)(TOKENS).logits.flatten(0, 1)
    torch.testing.assert_close(logprobs(source, layers_of(source)), expected.log_softmax(1), atol=5e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen2", "deepseek", "qwen3.5", "gemma4-moe", "gemma4-small", "gpt-oss"])
def test_a_layer_computes_with_the_weights_that_were_last_set(source_of, family):
    source = source_of(family)
    layers = layers_of(source)
    original = logprobs(source, layers)
    for layer in layers[:2]:
        names = [*layer.shape.matrices, *layer.shape.routers]
        for _, group in groupby(sorted(names, key=without_expert), key=without_expert):
            alike = list(group)  # a single expert may serve no token
            for name in alike:
                layer.set_weight(name, layer.weight(name).roll(1, dims=1))
            assert not torch.equal(logprobs(source, layers), original), alike
            for name in alike:
                layer.set_weight(name, layer.stored[f"{name}.weight"])
    assert torch.equal(logprobs(source, layers), original)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4-small"])
def test_no_stage_mixes_the_host_with_another_device(source_of, family, monkeypatch):
    """The meta device stands in for a GPU. It has no values, so the layer's scalar stays on the host."""
    tensor, on_host = WorkingCopyLoader.tensor, source_of(family)
    monkeypatch.setattr(WorkingCopyLoader, "tensor", lambda self, name: 0.5 if "scalar" in name else tensor(self, name))
    source = SourceModel(on_host.tensors, on_host.config, on_host.naming, LENGTH, "meta")
    assert logprobs(source, layers_of(source)).is_meta


@EACH_FAMILY
def test_folding_any_scales_leaves_the_model_as_it_is(source_of, family):
    source = source_of(family)
    layers, generator = layers_of(source), torch.Generator().manual_seed(0)
    original = logprobs(source, layers)
    for layer in layers:
        scales = {}
        for name, (own, outputs, plain_readers) in layer.scale_sources.items():
            if own not in scales:
                weight = layer.weight(own)
                scales[own] = torch.randn(len(weight), generator=generator).exp()
                if f"{own}.bias" in layer.stored:
                    layer.bias(own).div_(scales[own])
                layer.set_weight(own, weight / (scales[own] if weight.ndim == 1 else scales[own][:, None]))
                for reader in plain_readers:
                    layer.set_weight(reader, layer.weight(reader) * scales[own])
            layer.set_weight(name, layer.weight(name) * (scales[own] if outputs is None else scales[own][outputs]))
        layer._layer = layer._loader.load()  # it holds copies of the biases
    folded = logprobs(source, layers)
    assert not torch.equal(folded, original)
    torch.testing.assert_close(folded, original, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "unscaled"),
    [
        ("qwen3.5", set()),
        ("qwen3.5-moe", set()),
        ("deepseek-v3", {"o_proj"}),
        ("gemma4-moe", {"o_proj"}),
        ("gemma4-small", {"o_proj", "per_layer_input_gate", "per_layer_projection"}),
        ("gpt-oss", {"down_proj"}),
        ("phi4-mini", set()),
    ],
)
def test_only_these_matrices_go_without_scales(source_of, family, unscaled):
    names = [
        name for layer in layers_of(source_of(family)) for name in layer.shape.matrices - layer.scale_sources.keys()
    ]
    assert {name.rpartition(".")[2] for name in names} == unscaled


def test_values_that_another_layer_borrows_are_not_scaled(source_of):
    shape = source_of("qwen2").config.layers[0]
    assert scale_sources(shape, lends_kv=False)[OUTPUT].name == VALUE
    assert OUTPUT not in scale_sources(shape, lends_kv=True)


@pytest.mark.parametrize("family", ["qwen3.5-moe", "deepseek-v3", "gemma4-moe", "gpt-oss"])
def test_an_expert_is_calibrated_on_the_tokens_that_it_serves(source_of, family):
    """Those are the tokens whose output changes with the expert's weights."""
    layer = layers_of(source_of(family))[-1]
    experts, stream = layer.shape.experts, torch.randn(300, 64, generator=torch.Generator().manual_seed(0))
    chosen = layer.expert_chances(stream).topk(experts.top_k).indices
    for expert, names in enumerate(experts.names):
        before = layer.after_mlp(stream)
        layer.set_weight(names.down, -layer.weight(names.down))
        assert torch.equal((layer.after_mlp(stream) != before).any(dim=1), (chosen == expert).any(dim=1))
