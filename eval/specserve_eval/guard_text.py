"""The text that the guards measure on: bundled passages, a model's answers to bundled prompts, and the user's own."""

import json
from collections.abc import Sequence
from functools import cache
from importlib import resources
from itertools import chain, cycle, islice
from typing import NamedTuple

import yaml

from specserve.sampling_params import SamplingParams
from specserve_eval.own_text import SCORED_TOKENS, OwnText
from specserve_eval.subject import Item, Subject

_ANSWER_TOKENS = 192
_LONG_DOCUMENTS = 2


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    text: str


class Document(NamedTuple):
    kind: str  # passage, answer, long, own, or "task" and the name of one
    tokens: list[int]
    scored_from: int


@cache
def _bundled() -> dict[str, list[str]]:
    texts: dict[str, list[str]] = yaml.safe_load((resources.files("specserve_eval") / "guard_text.yaml").read_bytes())
    return texts


def passages() -> list[str]:
    return _bundled()["passages"]


def write_answers(subject: Subject, count: int, context: int) -> list[Answer]:
    prompts = [_prompt(subject, request)[-context // 2 :] for request in _bundled()["prompts"][:count]]
    return _answers(subject, prompts, context)


def own_documents(baseline: Subject, text: OwnText, context: int) -> list[Document]:
    unanswered = [list(prompt) for prompt, scored in text.excerpts if not scored]
    pairs = [(list(prompt), list(scored)) for prompt, scored in text.excerpts if scored]
    pairs += [(answer.prompt, answer.tokens) for answer in _answers(baseline, unanswered, context)]
    return [Document("own", prompt + scored, len(prompt)) for prompt, scored in pairs]


def task_documents(baseline: Subject, kind: str, items: Sequence[Item]) -> list[Document]:
    """The baseline's replies to items that it has been asked."""
    transcripts = map(baseline.transcript, items)
    return [Document(kind, prompt + reply[:SCORED_TOKENS], len(prompt)) for prompt, reply in transcripts if reply]


def _answers(subject: Subject, prompts: Sequence[list[int]], context: int) -> list[Answer]:
    """Sampled, since greedy text is too sure of itself to show a change.

    All models draw the same noise. Each prompt has its own, or the answers would run long or short together.
    """
    questions = [["answer", prompt, _ANSWER_TOKENS, seed] for seed, prompt in enumerate(prompts)]
    if missing := [index for index, question in enumerate(questions) if subject.recall(question) is None]:
        most = min(_ANSWER_TOKENS, context // 2)
        requests = [subject.model.request(prompts[at], SamplingParams(max_tokens=most, seed=at)) for at in missing]
        with subject.stage.progress(
            f"{subject.name}: guard answers", len(prompts) - len(missing), len(prompts)
        ) as advance:
            for number, reply in subject.model.run(requests):
                subject.remember(questions[missing[number]], json.dumps([reply.tokens, reply.text]).encode())
                advance(1)
    replies = (json.loads(subject.recall(question) or b"") for question in questions)
    return [Answer(prompt, *reply) for prompt, reply in zip(prompts, replies, strict=True)]


def documents(baseline: Subject, answers: Sequence[Answer], long_tokens: int, context: int) -> list[Document]:
    found = [Document("passage", _known_tokens(baseline, text)[:context], 1) for text in passages()]
    found += [Document("answer", answer.prompt + answer.tokens, len(answer.prompt)) for answer in answers]
    # A fault of the KV cache shows far into a text, and most where the text returns to its own beginning.
    length = min(long_tokens, context)
    pieces = [*passages(), *(answer.text for answer in answers)]
    for index in range(_LONG_DOCUMENTS):
        own = chain(pieces[index::_LONG_DOCUMENTS], pieces[index + 1 :: _LONG_DOCUMENTS])
        body = list(islice(cycle(_known_tokens(baseline, "\n\n".join(own))), length - length // 8))
        found.append(Document("long", body + body[1 : length // 8 + 1], length // 2))
    return found


def _prompt(subject: Subject, request: str) -> list[int]:
    if subject.tokenizer.has_chat_template:
        text = subject.front_end.render_chat([{"role": "user", "content": request}])
        return subject.tokenizer.encode(text, add_special_tokens=False)
    return _known_tokens(subject, f"{request}\n\n")


def _known_tokens(subject: Subject, text: str) -> list[int]:
    return [
        token for token in subject.tokenizer.encode_with_one_bos(text) if token < subject.plan.checkpoint.num_tokens
    ]
