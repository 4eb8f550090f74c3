"""LoRA on a real model: `python -m tests.measurements.lora MODEL TEXT_FILE [QUANTIZED_MODEL]`.

It makes eight random adapters of rank 16 on all matrices of the layers. It prints how far one adapter's logprobs are
from PEFT's in FP32, and the throughput on the load workload with all eight in one batch, over that of an engine without
LoRA. The two engines take turns, and every reply runs to its cap, so both write as many tokens.
"""

import gc
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from specserve.bench.engine_target import EngineTarget
from specserve.bench.race import race
from specserve.bench.workloads import standard_workload
from specserve.config.engine import EngineConfig
from specserve.models.checkpoint import Checkpoint
from tests.lora.conftest import logprobs
from tests.support.adapters import peft_logprobs, save_adapter
from tests.support.engines import Rig

ROUNDS = 3


def print_gaps(model, adapter, tokens):
    expected = peft_logprobs(model, adapter, tokens)
    beside, merged = Rig(model, spec_method="none", lora_modules={"a": adapter}), Rig(adapter, spec_method="none")
    results = {"beside the weights": logprobs(beside, "a", tokens), "merged": logprobs(merged, None, tokens)}
    for name, actual in (results | {"without the adapter": logprobs(beside, None, tokens)}).items():
        print(f"Mean gap from PEFT, {name}: {(actual - expected).abs().mean():.4f}")


def print_throughput(model, adapters):
    workload = replace(standard_workload("load"), ignore_eos=True)
    targets = {
        name: EngineTarget(EngineConfig(model, lora_modules=own)) for name, own in [("base", None), ("LoRA", adapters)]
    }
    for _ in range(ROUNDS):
        for target in targets.values():
            target.forget_prefixes()
        entries = {name: (target.engine, target.requests(workload)) for name, target in targets.items()}
        finishes = race(entries, workload.concurrency)
        base, adapted = (sum(map(len, finish.replies)) / finish.seconds for finish in finishes.values())
        print(f"{model}: {base:.1f} tokens/s, and {adapted:.1f} with eight adapters, which is {adapted / base:.1%}")


def main(model, text_file, *others):
    tokens = Checkpoint(model).tokenizer.encode(Path(text_file).read_text()[:20_000], False)[:512]
    with tempfile.TemporaryDirectory() as folder:
        options = {"r": 16, "lora_alpha": 32, "strength": 0.05}
        adapters = {f"{seed}": save_adapter(model, f"{folder}/{seed}", seed, **options) for seed in range(8)}
        print_gaps(model, adapters["0"], tokens)
        for served in (model, *others):
            gc.collect()
            print_throughput(served, adapters)


if __name__ == "__main__":
    main(*sys.argv[1:])
