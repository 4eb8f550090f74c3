"""Draft heads, inside the running engine, against the packages that train them."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from specserve import LLM, CheckpointError, ConfigError
from tests.support.engines import Rig
from tests.support.guesses import guesses_in_the_engine
from tests.support.heads import save_dflash, save_eagle3
from tests.support.tiny_models import edit_json, edit_tensors, save_tiny_model

ROOT = Path(__file__).parents[2]
ORACLES = Path(os.environ.get("HEAD_ORACLES", ROOT / "build/head-oracles"))
LAYERS = 8
HEADS = {
    "eagle3": save_eagle3,
    "eagle3, own taps, whole vocabulary": partial(save_eagle3, taps=[6, 1], draft_vocab=320),
    "speculators' eagle3": partial(save_eagle3, layout="speculators", norm_before_residual=True, norm_before_fc=True),
    "speculators' eagle 3.1": partial(
        save_eagle3, layout="speculators", taps=[1, 3, 7], family="qwen3", layers=2, fc_norm=True, norm_output=True
    ),
    "dflash": partial(save_dflash, target_layers=LAYERS),
    "dflash, sliding": partial(save_dflash, target_layers=LAYERS, taps=[1, 4, 7], window=9),
    "speculators' dflash": partial(save_dflash, target_layers=LAYERS, layout="speculators", taps=[2, 5]),
    "speculators' dflash, from the anchor": partial(
        save_dflash, target_layers=LAYERS, layout="speculators", taps=[3], sample_from_anchor=True
    ),
}


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    if not ORACLES.exists():
        pytest.skip("needs the packages that `make oracles` installs")
    folder, jobs, ours = tmp_path_factory.mktemp("heads"), [], {}
    target = save_tiny_model(folder / "target", num_hidden_layers=LAYERS, spread=0.1)
    for number, (name, save) in enumerate(HEADS.items()):
        head = save(folder / str(number))
        questions, ours[name] = zip(
            *guesses_in_the_engine(target, spec_method="draft_model", spec_model=head), strict=True
        )
        jobs.append([target, head, folder / name, questions])
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    command = [sys.executable, ROOT / "tests/oracles/head_oracle.py", folder / "jobs.json"]
    environment = os.environ | {"PYTHONPATH": str(ORACLES), "HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return {name: (torch.cat(ours[name]), torch.cat(torch.load(folder / name))) for name in HEADS}


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.slow
def test_logits_are_the_oracles(compared, name):
    ours, theirs = compared[name]
    assert len(ours) > 12
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 128}, "width 128 with 320 tokens, and the target has 64 and 320"),
        ({"eagle_config": None}, "an auxiliary layer of the target must be an integer from 0 to 2, got -1"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({"eagle_config": 5}, "cannot use"),
        ({"architectures": ["DFlash2DraftModel"]}, "'dflash2' are not supported"),
        ({"draft_vocab_size": 99}, r"d2t .* has shape \[100\]"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_with_the_reason(tiny, tmp_path, changes, message):
    edit_json(Path(save_eagle3(tmp_path, taps=[0, 1])) / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        LLM(tiny, spec_model=tmp_path)


def test_a_map_to_tokens_that_do_not_exist_is_refused(tiny, tmp_path):
    edit_tensors(Path(save_eagle3(tmp_path, taps=[0, 1])), lambda tensors: tensors["d2t"].add_(200))
    with pytest.raises(CheckpointError, match="outside the target's 320"):
        LLM(tiny, spec_model=tmp_path)


def test_the_method_must_be_the_heads(tiny, tiny_heads):
    with pytest.raises(ConfigError, match="is a head of the kind dflash"):
        LLM(tiny, speculative_config={"method": "eagle3", "model": tiny_heads[1]})


@pytest.mark.parametrize("head", [0, 1])
def test_a_head_can_be_timed_from_its_config(tiny, tiny_heads, head):
    rig = Rig(tiny, load_format="dummy", spec_method="draft_model", spec_model=tiny_heads[head], spec_tokens=3)
    rig.one([5, 6, 7], ignore_eos=True)
    assert rig.stats().drafted_by_position[2] > 5
