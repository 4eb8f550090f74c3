"""autoawq and auto-gptq unpack what we write, and we load what they pack."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny_models import edit_json, edit_tensors, linked_copy
from tests.support.variants import dequantized, logprobs

ROOT = Path(__file__).parents[2]
PYTHON = Path(os.environ.get("ORACLE_VENV", ROOT / "build/oracles")) / "bin/python"
OURS = {
    "awq": {"method": "awq"},
    "rtn-as-awq": {"method": "rtn", "format": "awq", "group_size": 32},
    "gptq": {"method": "gptq", "format": "gptq"},
    "auto-as-gptq": {"format": "gptq", "symmetric": False, "group_size": 32},
}
THEIRS = {
    "awq": {"method": "awq", "bits": 4, "group_size": 32, "shuffled": False},
    "gptq": {"method": "gptq", "bits": 4, "group_size": 32, "shuffled": False},
    "gptq-g_idx": {"method": "gptq", "bits": 4, "group_size": 32, "shuffled": True},
    "gptq-one-group": {"method": "gptq", "bits": 4, "group_size": -1, "shuffled": False},
    "gptq-8-bits": {"method": "gptq", "bits": 8, "group_size": 64, "shuffled": True},
}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON.exists(), reason="needs the environment that `make oracles` sets up"),
]


@pytest.fixture(scope="module")
def results(variant, original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("oracles")
    jobs = [["unpack", variant(**settings).path, folder / f"ours-{name}", {}] for name, settings in OURS.items()]
    jobs += [["pack", original, folder / f"theirs-{name}", settings] for name, settings in THEIRS.items()]
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    command = [PYTHON, ROOT / "tests/oracles/oracle.py", folder / "jobs.json"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize("name", OURS)
def test_they_unpack_what_we_write(results, variant, name):
    theirs, ours = load_file(results / f"ours-{name}"), dequantized(variant(**OURS[name]).path)
    assert theirs.keys() == ours.keys()
    assert all(torch.equal(theirs[layer], ours[layer]) for layer in ours)


@pytest.mark.parametrize("name", THEIRS)
def test_we_serve_what_they_pack(results, original, tmp_path, name):
    tensors, settings = load_file(results / f"theirs-{name}"), THEIRS[name]
    expected = {key.removeprefix("expected."): tensors.pop(key) for key in list(tensors) if key.startswith("expected.")}
    packed, plain = (linked_copy(original, tmp_path / kind) for kind in ("packed", "plain"))
    (packed / "model.safetensors").unlink()
    save_file(tensors, packed / "model.safetensors")
    config = {"quant_method": settings["method"], "desc_act": settings["shuffled"], "sym": False} | settings
    edit_json(packed / "config.json", quantization_config=config)
    edit_tensors(plain, lambda stored: stored.update({f"{layer}.weight": w for layer, w in expected.items()}))

    ours = dequantized(packed)
    assert all(torch.equal(ours[layer], weight) for layer, weight in expected.items())
    wanted = logprobs(plain, dtype="float32")
    torch.testing.assert_close(logprobs(packed, dtype="float32", quantize_activations=False), wanted, atol=2e-4, rtol=0)
    assert (logprobs(packed) - wanted).abs().mean() < 0.02
