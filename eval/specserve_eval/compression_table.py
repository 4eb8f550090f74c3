"""What each KV compression loses and gains: `python -m specserve_eval.compression_table MODEL TEXT_FILE`."""

import argparse
import math
from pathlib import Path
from statistics import fmean
from typing import Any

from specserve.config.engine import EngineConfig
from specserve.files.records import read_text
from specserve.sampling_params import SamplingParams
from specserve.startup.start import start_engine
from specserve_eval import guard_text
from specserve_eval.lm import SpecserveLM
from specserve_eval.tasks import retrieval


def _scores(model: SpecserveLM, context: list[int], continuation: list[int]) -> list[Any]:
    ((_, reply),) = model.run([model.scoring(context, continuation)])
    return [score for score in reply.prompt_scores or () if score]


def _most_decoding(model: SpecserveLM, prompts: list[list[int]], reply_tokens: int) -> int:
    """The most requests that get a token in one step, until the first has ended."""
    engine, most = model.engine, 0
    requests = [model.request(prompt, SamplingParams(max_tokens=reply_tokens, ignore_eos=True)) for prompt in prompts]
    for request in requests:
        engine.add(request)
    updates = engine.step()
    while not any(update.finish_reason for update in updates):
        most, updates = max(most, len(updates)), engine.step()
    engine.cancel({request.id for request in requests})
    return most


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    for name, usual in {
        "prompt": 4000,
        "budget": 1000,
        "scored": 512,
        "windows": 4,
        "questions": 30,
        "pool-mib": 704,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=usual)
    given = parser.parse_args(arguments)
    print("| Method | Requests decoding at once | Retrieved | Perplexity |\n|---|--:|--:|--:|")
    for method in ("none", "snapkv", "h2o", "recent"):
        settings = {"kv_compression": method, "kv_budget": given.budget, "kv_cache_memory_bytes": given.pool_mib << 20}
        model = SpecserveLM(start_engine(EngineConfig(given.model, spec_method="none", **settings)), use_tqdm=False)
        encode, size = model.tok_encode, given.prompt + given.scored
        tokens = encode(read_text(given.text))
        windows = [tokens[first : first + size] for first in range(0, len(tokens) - size, size)]
        asked = retrieval.items(guard_text.passages(), model.engine.tokenizer, given.prompt)[: given.questions]
        found = sum(
            all(score.rank == 1 for score in _scores(model, encode(row["text"]), encode(row["answer"], False)))
            for row in asked
        )
        scored = (_scores(model, window[: given.prompt], window[given.prompt :]) for window in windows[: given.windows])
        perplexity = math.exp(-fmean(score.logprob for scores in scored for score in scores))
        most = _most_decoding(model, [window[: given.prompt] for window in windows], given.scored)
        print(f"| `{method}` | {most} | {found} of {len(asked)} | {perplexity:.2f} |", flush=True)


if __name__ == "__main__":
    main()
