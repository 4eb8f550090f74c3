"""Tasks that a tiny random model can do well at, because their answers are its own."""

import json
import random

from lm_eval.api.instance import Instance

from specserve import LLM, SamplingParams
from specserve_eval.lm import SpecserveLM
from tests.support.tiny_models import WORDS


def instances(kind, arguments):
    return [Instance(kind, {}, entry, 0) for entry in arguments]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def phrases(count, seed, length=5):
    generator = random.Random(seed)
    return [f"{' '.join(generator.choices(WORDS.split(), k=length))} {index}" for index in range(count)]


def choice_rows(model, count, seed=0, template="{}", pick=max):
    """The right one of four choices is the one that the model finds likeliest."""
    generator, prompts = random.Random(seed), phrases(count, seed)
    choices = [["".join(pair) for pair in zip(generator.sample("BCDFGHJK", 4), "QXZW", strict=True)] for _ in prompts]
    pairs = [(template.format(prompt), f" {c}") for prompt, own in zip(prompts, choices, strict=True) for c in own]
    scores = iter(SpecserveLM(str(model), use_tqdm=False).loglikelihood(instances("loglikelihood", pairs)))
    rows = []
    for prompt, own in zip(prompts, choices, strict=True):
        likelihoods = {choice: next(scores)[0] for choice in own}
        rows.append({"prompt": prompt, "choices": own, "answer": pick(own, key=likelihoods.get)})
    return rows


def generated_rows(model, count, max_tokens):
    """The right answer is the model's whole greedy reply in a chat."""
    prompts = phrases(count, seed=7)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    outputs = LLM(str(model)).chat(chats, SamplingParams(temperature=0, max_tokens=max_tokens), use_tqdm=False)
    replies = [output.outputs[0].text for output in outputs]
    return [{"prompt": p, "answer": reply} for p, reply in zip(prompts, replies, strict=True) if reply.strip()]
