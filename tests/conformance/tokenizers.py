"""A tokenizer's text, token by token and under grammars, beside that of transformers."""

import json
import random

from transformers import AutoTokenizer, MistralCommonBackend

from specserve.checkpoint.sources import TokenizerSource
from specserve.engine.detokenizer import Detokenizer
from specserve.grammar.compiler import Compiler, error_of
from specserve.grammar.writer import GrammarWriter
from specserve.structured_outputs import StructuredOutputsParams
from specserve.tokenizer.files import uses_tekken
from specserve.tokenizer.tokenizer import Tokenizer

TEXTS = [
    "def f(x):\n    if x:\n\t\treturn  [1,   22]\n\n\n",
    "naïve café, 你好世界, 👩‍💻 and ½ of 12345.",
    "<b>bold</b> <table><tr><td>1</td></tr></table>",
]


def transformers_tokenizer(folder):
    """Only a Mistral model's config would lead AutoTokenizer to the class that is made for tekken.json."""
    return (MistralCommonBackend if uses_tekken(folder) else AutoTokenizer).from_pretrained(folder)


def check_tokenizer(folder):
    ours = Tokenizer(TokenizerSource(folder, {"model_type": "llama"}))
    theirs = transformers_tokenizer(folder)
    assert ours.size == len(theirs), f"it has {ours.size} tokens, and {len(theirs)} in transformers"
    for text in TEXTS:
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text), f"{text!r} is encoded differently"
    _check_decoding(ours, theirs)
    _check_grammars(ours, theirs)
    return f"all {ours.size} ids decode as in transformers' {type(theirs).__name__}"


def _their_reply(theirs, prompt, tokens, skip=False):
    whole = theirs.decode([*prompt, *tokens], skip_special_tokens=skip, clean_up_tokenization_spaces=False)
    return whole.removeprefix(theirs.decode(prompt))


def _check_decoding(ours, theirs):
    prompt = ours.encode("a", add_special_tokens=False)
    texts = [ours.encode(text, add_special_tokens=False) for text in TEXTS]
    for tokens in [*([token] for token in range(ours.size)), *texts]:
        for skip in (False, True) if tokens[0] in ours.added_tokens else (False,):
            stream = Detokenizer(ours, prompt, ours.special_tokens if skip else frozenset())
            streamed = "".join(stream.add([token]) for token in tokens) + stream.flush()
            expected = _their_reply(theirs, prompt, tokens, skip)
            assert streamed == expected, f"{tokens} streams as {streamed!r}, and is {expected!r} in transformers"


def _check_grammars(ours, theirs):
    """Whichever of the allowed tokens a model picks, their text is the one that the grammar asks for."""
    prompt, generator = ours.encode("a", add_special_tokens=False), random.Random(0)
    compiler = Compiler(lambda: ours.vocabulary([ours.eos_token_id]), lambda text: ours.encode(text, False))
    for text in TEXTS * 5:
        writer = GrammarWriter({})
        grammar = writer.finish(writer.structure(StructuredOutputsParams(choice=[text, json.dumps(text)])))
        matcher, tokens = compiler.matcher(grammar).deep_copy(), []
        while not matcher.is_stopped():
            bias = matcher.compute_logit_bias()
            tokens.append(generator.choice([token for token, is_allowed in enumerate(bias) if is_allowed]))
            assert matcher.consume_token(tokens[-1]), error_of(matcher)
        reply = _their_reply(theirs, prompt, tokens, skip=True)
        assert reply in (text, json.dumps(text)), f"a grammar for {text!r} allows {reply!r}"
