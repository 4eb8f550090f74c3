"""The served layers on the backend for whole windows, against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from specserve.models.checkpoint import Checkpoint
from specserve_quant.layer import CalibrationLayer
from tests.support.families import FAMILIES, save_family
from tests.support.tiny_models import save_tiny_model

LENGTH = 60  # longer than the sliding windows
DENSE_FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 37},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
}


def saved(folder, family):
    if family in FAMILIES:
        return Checkpoint(str(save_family(folder, family)))
    return Checkpoint(str(save_tiny_model(folder, family, torch.float32, **DENSE_FAMILIES[family])))


def layers_of(checkpoint):
    tables = checkpoint.model_config.rope_tables(LENGTH, "cpu")
    return [
        CalibrationLayer(checkpoint.tensors, checkpoint.model_config, checkpoint.naming, index, table)
        for index, table in enumerate(tables)
    ]


def forward(layer, stream):
    return layer.after_mlp(layer.after_attention(stream))


@pytest.mark.parametrize("family", [*DENSE_FAMILIES, *FAMILIES])
@torch.no_grad()
def test_each_layer_is_that_of_transformers(tmp_path, family):
    checkpoint = saved(tmp_path, family)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    streams = []
    for module in model.model.layers:
        module.register_forward_hook(lambda _, inputs, output: streams.append((inputs[0], output)))
    model(torch.randint(200, (3, LENGTH), generator=torch.Generator().manual_seed(0)))

    for layer, (before, after) in zip(layers_of(checkpoint), streams, strict=True):
        given = before.clone()
        torch.testing.assert_close(forward(layer, given), after, atol=2e-4, rtol=1e-4)
        assert torch.equal(given, before)


@pytest.mark.parametrize("family", ["qwen2", "deepseek"])
def test_a_layer_computes_with_the_weights_that_were_last_set(tmp_path, family):
    checkpoint = saved(tmp_path, family)
    layer = layers_of(checkpoint)[-1]
    stream = torch.randn(2, LENGTH, checkpoint.model_config.hidden_size, generator=torch.Generator().manual_seed(0))
    original = forward(layer, stream)
    for name in layer.shape.matrices:
        layer.set_weight(name, 2 * layer.weight(name))
        assert not torch.equal(forward(layer, stream), original), name
        layer.set_weight(name, layer.stored[f"{name}.weight"])
        assert torch.equal(forward(layer, stream), original), name
