"""Each family of `tests/support/shrunk.py` through each method, and into the form that other runtimes load."""

import json
import re
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from specserve import ConfigError, quantize
from specserve.checkpoint.workspace import Workspace
from specserve.engine.logits import next_token_logits
from specserve.models.checkpoint import Checkpoint
from specserve.quantization import own_text
from specserve.quantization.run import held_out_tokens
from specserve_kernels.quantized import QuantizedMatrix
from specserve_quant.layer_weights import read_stored_layer
from specserve_quant.source_model import SourceModel
from specserve_quant.whole_model import WholeModel
from tests.support.engines import Rig
from tests.support.mtp import save_with_mtp
from tests.support.shrunk import CONFIGS, save_shrunk
from tests.support.tiny_models import edit_json, edit_tensors, linked_copy
from tests.support.variants import TOKENS, logprobs, quantization_config, weight_bytes

EACH_CONFIG = pytest.mark.parametrize("name", CONFIGS)
WITH_MTP = ("qwen3.5", "qwen3.5-moe", "deepseek-v3")
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
METHODS = {
    "rtn": {"symmetric": True},
    "awq": {"format": "awq"},
    "gptq": {"format": "gptq"},
    "auto": {"kv_cache_dtype": "fp8"},
    "int8": {},
    "fp8": {},
    "nvfp4": {},
}


def spread_the_norms(tensors):
    """As in trained models, some channels are far larger than others. Otherwise calibration has nothing to find."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if "norm" in name and not re.search(r"[qk]_norm|vis|modal", name):
            offset = float(tensor.float().mean() < 0.5)
            factors = (0.8 * torch.randn(tensor.shape, generator=generator) - 0.8).exp()
            tensor.copy_((tensor + offset) * factors - offset)


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    @cache
    def make(name):
        folder = (save_with_mtp if name in WITH_MTP else save_shrunk)(tmp_path_factory.mktemp(name), name)
        edit_tensors(folder, spread_the_norms)
        for file in PROCESSOR_FILES:
            (folder / file).write_text(json.dumps({"name": file}))
        return folder

    return make


@pytest.fixture(scope="module")
def variant_of(source_of, quick, tmp_path_factory):
    @cache
    def make(name, method):
        return quantize(source_of(name), tmp_path_factory.mktemp(method), method=method, **quick, **METHODS[method])

    return make


@cache
def served(folder, kv_cache_dtype="float16"):
    settings = {"dtype": "float32", "quantize_activations": False, "spec_method": "none"}
    engine = Rig(folder, kv_cache_dtype=kv_cache_dtype, **settings).engine
    texts = held_out_tokens(Checkpoint(str(folder))).tolist()
    return torch.cat([rows.log_softmax(dim=1) for text in texts for rows in next_token_logits(engine, text)])


def kl(actual, wanted):
    return float(torch.nn.functional.kl_div(actual, wanted, reduction="batchmean", log_target=True))


@pytest.mark.parametrize("method", METHODS)
@EACH_CONFIG
@pytest.mark.slow
def test_the_served_variant_is_the_one_that_was_measured(source_of, variant_of, name, method):
    """A scale that is folded wrongly shows here, since the measurement runs without folding."""
    result = variant_of(name, method)
    assert 0 < result.kl < {"int8": 0.01, "fp8": 0.05}.get(method, 0.25)
    assert kl(served(result.path), served(source_of(name))) == pytest.approx(result.kl, rel=0.1)


@EACH_CONFIG
@pytest.mark.slow
def test_a_mixture_of_widths_at_high_effort_is_served_as_it_was_measured(source_of, variant_of, quick, tmp_path, name):
    source = source_of(name)
    limit = sum(len(weight_bytes(variant_of(name, method).path)) for method in ("auto", "int8")) // 2
    result = quantize(source, tmp_path, max_size=limit, effort="high", **quick | {"num_samples": 4})
    assert len(weight_bytes(tmp_path)) <= limit
    assert {matrix.bits for matrix in layer_matrices(tmp_path)} == {4, 8}
    assert kl(served(tmp_path), served(source)) == pytest.approx(result.kl, rel=0.1)


def layer_matrices(folder):
    checkpoint = Checkpoint(str(folder))
    for index in range(len(checkpoint.model_config.layers)):
        parts = checkpoint.tensors, checkpoint.format, checkpoint.model_config, checkpoint.naming, index
        yield from (one for one in read_stored_layer(*parts).values() if isinstance(one, QuantizedMatrix))


@EACH_CONFIG
def test_the_model_with_gradients_is_the_served_one(source_of, name):
    checkpoint = Checkpoint(str(source_of(name)))
    tokens = held_out_tokens(checkpoint)
    source = SourceModel(checkpoint.tensors, checkpoint.model_config, checkpoint.naming, tokens.shape[1], "cpu")
    actual = source.head_logprobs(WholeModel(source, source.layer_weights).head_inputs(tokens), source.head)
    assert kl(actual, served(source_of(name))) < 1e-3


@EACH_CONFIG
@pytest.mark.slow
def test_calibrated_methods_beat_plain_rounding(source_of, variant_of, tmp_path, name):
    """Each against rounding to the same grid, by the error of the last layer's output on text that it has not seen."""
    error = {method: variant_of(name, method).layer_errors[-1] for method in ("rtn", "awq", "gptq", "auto")}
    with_zero_points = quantize(source_of(name), tmp_path, method="rtn", use_tqdm=False).layer_errors[-1]
    assert error["gptq"] < 0.9 * error["rtn"]
    assert error["auto"] < error["awq"] < 0.9 * with_zero_points


@EACH_CONFIG
@pytest.mark.slow
def test_each_layer_that_attends_gets_kv_scales_that_fit(variant_of, name):
    folder = variant_of(name, "auto").path
    model_config, tensors = Checkpoint(str(folder)).model_config, load_file(folder / "model.safetensors")
    scaled = [int(found[1]) for key in tensors if (found := re.search(r"(\d+)\.self_attn\.[kv]_scale$", key))]
    assert sorted(scaled) == sorted(2 * list(model_config.attention_layers))
    assert 0 < kl(served(folder, "fp8"), served(folder)) < 0.01


def is_skipped(config, module):
    """As vLLM and transformers match each format's list."""
    match config["quant_method"]:
        case "awq":
            return any(entry in module for entry in config["modules_to_not_convert"] or ["lm_head"])
        case "gptq":
            return any(re.match(entry.removeprefix("-:"), module) for entry in config.get("dynamic", ["lm_head"]))
    return any(re.match(entry.removeprefix("re:"), module) for entry in config["ignore"])


def runtime_names(module):
    """The text part of a multimodal model is nested in one way by transformers, and in another by vLLM."""
    if inner := re.match(r"(?:model\.language_model|language_model\.model)\.(.*)", module):
        return [f"model.language_model.{inner[1]}", f"language_model.model.{inner[1]}"]
    if encoder := re.match(r"(?:model\.)?((?:vis|embed_vision|multi_modal).*)", module):
        return [encoder[1], f"model.{encoder[1]}"]
    return [module]


@pytest.mark.parametrize("method", ["awq", "gptq", "auto"])
@EACH_CONFIG
@pytest.mark.slow
def test_what_is_not_quantized_is_kept_and_listed(source_of, variant_of, name, method):
    source, folder = source_of(name), variant_of(name, method).path
    before, after = (load_file(one / "model.safetensors") for one in (source, folder))
    foreign = Checkpoint(str(source)).naming.foreign_in(before)
    assert all(torch.equal(before[key], after[key]) and before[key].dtype == after[key].dtype for key in foreign)
    assert any("vis" in key for key in foreign) == ("vision_config" in CONFIGS[name])
    assert all((folder / file).read_bytes() == (source / file).read_bytes() for file in PROCESSOR_FILES)
    stated, written = (json.loads((one / "config.json").read_text()) for one in (source, folder))
    assert {key: written[key] for key in stated} == stated

    def modules(tensors, suffixes):
        return {key.rpartition(".")[0] for key in tensors if key.endswith(suffixes) and tensors[key].ndim == 2}

    plain, quantized = modules(after, ".weight"), modules(after, (".qweight", ".weight_packed"))
    # Only stacked experts get new names.
    assert {module for module in plain | quantized if module not in modules(before, ".weight")} == {
        module for module in quantized if ".experts." in module and name != "deepseek-v3"
    }
    for module in (module for module in plain | quantized if "embed_tokens" not in module):
        for known_as in runtime_names(module):
            assert is_skipped(quantization_config(folder), known_as) == (module in plain), known_as


# transformers finds the experts of Gemma 4 and gpt-oss only where they are stacked.
@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in ("gemma4-moe", "gpt-oss")])
@pytest.mark.slow
def test_transformers_loads_the_variant_and_agrees(variant_of, name):
    folder, tokens = variant_of(name, "rtn").path, torch.tensor(TOKENS)
    kind = AutoModelForImageTextToText if "text_config" in CONFIGS[name] else AutoModelForCausalLM
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    assert all(key.startswith(Checkpoint(str(folder)).naming.foreign) for key in report["unexpected_keys"])
    with torch.no_grad():
        theirs = -torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
    ours = logprobs(folder, dtype="float32", quantize_activations=False, spec_method="none")
    assert (ours - theirs).abs().mean() < 0.01


@pytest.mark.parametrize(("name", "method"), [*zip(WITH_MTP, ("awq", "auto", "gptq"), strict=True)])
@pytest.mark.slow
def test_the_variant_drafts_with_its_mtp_layer(variant_of, name, method):
    folder, reply = variant_of(name, method).path, {"max_tokens": 12, "logprobs": 1, "ignore_eos": True}
    rig = Rig(folder).with_free_tokens()
    assert rig.engine.speculator.model.name == "mtp"
    assert rig.one(TOKENS[:20], **reply).scores == Rig(folder, spec_method="none").one(TOKENS[:20], **reply).scores
    assert rig.stats().draft_tokens > 0


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gpt-oss"])
def test_kv_scales_alone_leave_every_tensor_as_it_is(source_of, quick, tmp_path, name):
    quantize(source_of(name), tmp_path, method="none", kv_cache_dtype="fp8", **quick | {"num_samples": 1})
    before, after = (load_file(one / "model.safetensors") for one in (source_of(name), tmp_path))
    assert all(torch.equal(tensor, after[key]) for key, tensor in before.items())
    assert {key.rpartition(".")[2] for key in after.keys() - before.keys()} == {"k_scale", "v_scale"}


def test_an_encoder_may_hold_infinite_bounds(source_of, tmp_path):
    bound, source = "model.vision_tower.encoder.input_max", linked_copy(source_of("gemma4-small"), tmp_path / "in")
    edit_tensors(source, lambda tensors: tensors.update({bound: torch.tensor(torch.inf)}))
    out = quantize(source, tmp_path / "out", method="int8", use_tqdm=False).path
    assert load_file(out / "model.safetensors")[bound] == torch.inf


@pytest.mark.slow
def test_a_run_resumes_with_the_keys_and_values_that_later_layers_borrow(
    source_of, variant_of, quick, tmp_path, monkeypatch
):
    save, settings = Workspace.save, quick | METHODS["auto"]

    def stop_at_the_first_borrower(self, name, *arguments):
        if name == "layer-3":
            raise KeyboardInterrupt
        save(self, name, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Workspace, "save", stop_at_the_first_borrower)
        quantize(source_of("gemma4-small"), tmp_path, **settings)
    quantize(source_of("gemma4-small"), tmp_path, **settings)
    assert weight_bytes(tmp_path) == weight_bytes(variant_of("gemma4-small", "auto").path)


def test_a_hybrid_model_writes_the_same_text_in_any_memory_that_holds_a_few_states(tmp_path, monkeypatch):
    """As in the published models, the states take more room than the keys and values."""
    heads = {"linear_key_head_dim": 256, "linear_value_head_dim": 256, "linear_num_value_heads": 2}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 1}
    checkpoint = Checkpoint(str(save_shrunk(tmp_path, "qwen3.5", **heads, **layers)))
    monkeypatch.setattr(own_text, "_REPLY_TOKENS", 16)
    monkeypatch.setattr(own_text, "_SPARE_MEMORY", 0)
    written = []
    for free in (1 << 30, 8 << 20, 3 << 20):
        monkeypatch.setattr(own_text, "_free_memory", lambda _, free=free: free)
        written.append(own_text.write_calibration(checkpoint, 2, 100, 0))
    assert [source for _, source in written] == ["written by the model"] * 2 + ["bundled text"]
    assert torch.equal(written[0][0], written[1][0])


def test_a_model_that_is_published_in_mxfp4_is_refused_before_its_weights_are_needed(tmp_path):
    source = save_shrunk(tmp_path / "in", "gpt-oss")
    edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    (source / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"quantized already \(mxfp4\); serve it as it is"):
        quantize(source, tmp_path / "out")
