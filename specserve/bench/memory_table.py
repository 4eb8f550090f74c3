"""How a model would fit on GPUs, from its config alone: `python -m specserve.bench.memory_table MODEL`."""

import argparse
from dataclasses import replace

from specserve.config.engine import EngineConfig
from specserve.config.limits import GPU_DEFAULTS
from specserve.startup.memory import GPU_RESERVE
from specserve.startup.model_plan import ModelPlan

_LOGIT_ROWS = 512
_MOST_GPUS = 8


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--card-gib", type=float, default=80)
    given = parser.parse_args(arguments)
    print(
        "| Weights | GPUs | Weights on each, GiB | KV of a token on each, KiB | Tokens of KV |\n|---|--:|--:|--:|--:|"
    )
    for label, quantization in (("16-bit", None), ("8-bit", "int8"), ("4-bit", "rtn")):
        config = EngineConfig(given.model, load_format="dummy", quantization=quantization)
        whole, allowed = ModelPlan.for_target(config), given.card_gib * 2**30 * config.gpu_memory_utilization
        for ranks in (size for size in whole.checkpoint.model_config.parallel_sizes if size <= _MOST_GPUS):
            plan = replace(whole, ranks=ranks)
            weights, token = plan.checkpoint.weight_bytes(plan.precision) / ranks, plan.kv_bytes_per_token()
            tokens = int(allowed - GPU_RESERVE - plan.fixed_bytes(GPU_DEFAULTS.batched_tokens, _LOGIT_ROWS)) // token
            room = f"{tokens:,}" if tokens > 0 else "does not fit"
            print(f"| {label} | {ranks} | {weights / 2**30:.1f} | {token / 2**10:g} | {room} |")


if __name__ == "__main__":
    main()
