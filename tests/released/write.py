"""At a release, keeps what it writes and how it reads that: `python -m tests.released.write tests/released/COMMIT`.

The folder must already hold `settings/`, with a file of each kind that users write themselves.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from specserve import evaluate, quantize
from specserve.deploy.deploy_file import Exposure
from tests.deploy.test_traffic import Sample, observe
from tests.released import reading, surface
from tests.support.quizzes import choice_rows, write_rows
from tests.support.tiny_models import WORDS, save_tiny_model

RECIPES = {
    "awq": {"method": "awq"},
    "gptq": {"method": "gptq", "format": "gptq"},
    "auto-fp8-kv": {"method": "auto", "kv_cache_dtype": "fp8"},
    "int8": {"method": "int8"},
    "fp8": {"method": "fp8"},
}


async def promote_one_and_advance_another(traffic):
    for model, reviews in (("org/second", 2), ("org/third", 1)):
        await traffic.start(None, {"model": model, "override_gate": "a hurry"}, Exposure("rollout"))
        for _ in range(reviews):
            observe(traffic, Sample(0.1, 1, 20))


def write(release, scratch):
    os.chdir(release / "checkpoints")
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    save_tiny_model("base", num_hidden_layers=1, tie_word_embeddings=True, **shape)
    Path("text.txt").write_text(f"{WORDS}\n" * 40)
    for name, recipe in RECIPES.items():
        calibration = {} if name in ("int8", "fp8") else {"calibration": "text.txt", "num_samples": 4, "seq_len": 64}
        quantize("base", name, use_tqdm=False, **recipe, **calibration)
    write_rows(Path("quiz.jsonl"), choice_rows("base", 400))
    for name in ("int8", "awq"):
        evaluate(
            name,
            baseline="base",
            tasks=["quiz.jsonl"],
            margin=10,
            guard_prompts=6,
            long_document_tokens=128,
            use_cache=False,
        )
    for name in ("text.txt", "quiz.jsonl"):
        Path(name).unlink()
    for record in Path().glob("*/specserve_*.json"):
        record.write_text(record.read_text().replace(str(Path.cwd()), "FOLDER"))  # in place of this machine's path

    deployment = release / "settings/deploy.yaml", release / "deploy.state.json"
    reading.rollout_status(*deployment, promote_one_and_advance_another)
    expected = {
        "settings": reading.settings(release / "settings"),
        "logprobs": {name: reading.logprobs(name) for name in RECIPES},
        "rollout": reading.rollout_status(*deployment),
    }
    (release / "expected.json").write_text(json.dumps(expected) + "\n")
    (release / "names.txt").write_text("".join(f"{name}\n" for name in sorted(surface.public_names(release, scratch))))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(sys.argv[1]).absolute(), Path(scratch))
