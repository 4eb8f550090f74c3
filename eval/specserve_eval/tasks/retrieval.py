"""The task `retrieval`: numbers are hidden all over a long text, and its end asks for one.

An item is right if greedy decoding would give the whole number. The questions on a text share it as a prefix. As in a
request, the cache is compressed after the question, so this does not show what a later turn could still find.
"""

import random
import re
from typing import Any

from specserve.tokenizer.tokenizer import Tokenizer
from specserve_eval.settings import RETRIEVAL, RETRIEVAL_ITEMS
from specserve_eval.tasks import definitions

NAME = RETRIEVAL
SHORTEST = 512  # tokens; in fewer, the numbers would be most of the text
_OWNERS = ("baker", "pilot", "nurse", "farmer", "painter", "sailor", "judge", "tailor", "miner", "dancer")
QUESTIONS_PER_TEXT = len(_OWNERS)
_TEXTS = RETRIEVAL_ITEMS // QUESTIONS_PER_TEXT
_SPARE_TOKENS = 48  # for the question and its answer
_DEFINITION = {
    "task": NAME,
    "test_split": "test",
    "output_type": "loglikelihood",
    "doc_to_text": lambda row: row["text"],
    "doc_to_target": lambda row: row["answer"],
    "target_delimiter": "",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}


def _fact(owner: str) -> str:
    return f"The secret number of the {owner} is"


def items(passages: list[str], tokenizer: Tokenizer, tokens: int) -> list[dict[str, str]]:
    """Each has at most so many tokens, if that leaves room for its numbers."""
    sentences = [sentence for passage in passages for sentence in re.split(r"(?<=\.)\s+", passage.strip())]
    sizes = {sentence: len(tokenizer.encode(f" {sentence}", False)) + 1 for sentence in sentences}
    rows = []
    for seed in range(_TEXTS):
        rng = random.Random(seed)
        numbers = {owner: f" {rng.randrange(10**6, 10**7)}" for owner in _OWNERS}
        parts = [f"{_fact(owner)}{number}." for owner, number in numbers.items()]
        room = tokens - _SPARE_TOKENS - len(tokenizer.encode(" ".join(parts), True))
        while fitting := [sentence for sentence in sentences if sizes[sentence] <= room]:
            for sentence in rng.sample(fitting, len(fitting)):
                if sizes[sentence] <= room:
                    parts.append(sentence)
                    room -= sizes[sentence]
        rng.shuffle(parts)
        for owner, number in numbers.items():
            question = f"Question: What is the secret number of the {owner}?\nAnswer: {_fact(owner)}"
            rows.append({"text": f"{' '.join(parts)}\n\n{question}", "answer": number})
    return rows


def load(passages: list[str], tokenizer: Tokenizer, tokens: int) -> list[Any]:
    return definitions.build(_DEFINITION, {"test": items(passages, tokenizer, tokens)})
