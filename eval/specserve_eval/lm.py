"""The engine as an lm-eval model. Importing this module registers it under the name `specserve`."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import lm_eval.models  # noqa: F401  lm-eval lists its own models only if it finds its registry empty
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from rich.console import Console
from rich.progress import track

from specserve.config.checks import refuse_unknown
from specserve.config.engine import EngineConfig
from specserve.engine.engine import Engine
from specserve.engine.input_processor import InputProcessor
from specserve.engine.messages import Request, Update
from specserve.errors import ConfigError
from specserve.sampling_params import SamplingParams
from specserve.startup.start import start_engine
from specserve.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# The choices of a question share the whole blocks of their context, so small blocks share the most.
SHARING_BLOCK_SIZE = 8
_DEFAULT_REPLY_TOKENS = 256
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "skip_special_tokens")
_WITHOUT_EFFECT = ("batch_size", "max_batch_size", "device")  # lm-eval's command line passes these to every model

Pair = tuple[tuple[str, str], list[int], list[int]]  # context and continuation as text, then each as tokens


def render_chat(tokenizer: Tokenizer, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
    """Two models must get the same prompts, even if midnight passes between their turns."""
    return tokenizer.render_chat_repeatably(
        messages, add_generation_prompt=add_generation_prompt, continue_final_message=not add_generation_prompt
    )


@register_model("specserve")
class SpecserveLM(TemplateLM):  # type: ignore[misc]
    def __init__(self, pretrained: str | Engine, use_tqdm: bool = True, **settings: Any) -> None:
        """`pretrained` is a hub id or a folder, and the settings are the engine flags of `specserve serve`."""
        super().__init__()
        if not isinstance(pretrained, Engine):
            usual = {"block_size": SHARING_BLOCK_SIZE, "max_model_len": settings.pop("max_length", None)}
            given = {name: value for name, value in settings.items() if name not in _WITHOUT_EFFECT}
            pretrained = start_engine(
                EngineConfig.from_settings(usual | given | {"model": pretrained}).for_large_batches()
            )
        self.engine, self._show_progress = pretrained, use_tqdm
        self.tokenizer = self.engine.tokenizer.transformers
        self.max_length = self.engine.info.limits.max_model_len
        self._input_processor = InputProcessor(self.engine.info, self.engine.tokenizer)
        self._has_truncated = False

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id or 0)

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else int(self.tokenizer.bos_token_id)

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return render_chat(self.engine.tokenizer, chat_history, add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokenizer = self.engine.tokenizer
        if add_special_tokens is None:
            return tokenizer.encode_with_one_bos(string)
        return tokenizer.encode(string, add_special_tokens)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        scores: list[tuple[float, bool]] = super().loglikelihood(requests, disable_tqdm)
        return scores

    def _loglikelihood_tokens(self, requests: list[Pair], **_: Any) -> list[tuple[float, bool]]:
        scoring = [self.scoring(context, continuation) for _, context, continuation in requests]
        return self._answer("loglikelihood", [texts for texts, *_ in requests], scoring, _likelihood)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in track(requests, "Scoring", console=Console(stderr=True), disable=not self._show_progress):
            # A window's last token is predicted and not computed, but it counts towards the engine's context.
            windows = get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length - 1, context_len=1
            )
            replies = dict(self.run([self.scoring(*make_disjoint_window(window)) for window in windows]))
            totals.append(sum((_likelihood(replies[index])[0] for index in sorted(replies)), 0.0))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        generating, repeats = [], Counter[str]()
        for context, options in (request.args for request in requests):
            generating.append(self._generating(context, options, seed=repeats[context]))
            repeats[context] += 1
        return self._answer("generate_until", [request.args for request in requests], generating, _text)

    def request(self, prompt: Sequence[int], params: SamplingParams) -> Request:
        return self._input_processor.request(prompt, params)

    def run(self, requests: Sequence[Request]) -> Iterator[tuple[int, Update]]:
        """Each request's number and whole reply, as they finish."""
        engine, unsent = self.engine, enumerate(requests)
        numbers: dict[str, int] = {}
        replies: dict[str, Update] = {}
        try:
            while True:
                # Enough to fill every step. The scheduler looks through all that wait, each time.
                while len(numbers) < 2 * engine.info.limits.max_num_seqs and (entry := next(unsent, None)):
                    numbers[entry[1].id] = entry[0]
                    engine.add(entry[1])
                if not numbers:
                    return
                for update in engine.step():
                    if (reply := replies.setdefault(update.request_id, update)) is not update:
                        reply.absorb(update)
                    if update.finish_reason:
                        yield numbers.pop(update.request_id), replies.pop(update.request_id)
        finally:
            engine.cancel(set(numbers))

    def _answer(self, kind: str, asked: list[Any], requests: list[Request], read: Callable[[Update], Any]) -> list[Any]:
        answers: list[Any] = [None] * len(requests)
        console, hidden = Console(stderr=True), not self._show_progress
        for number, reply in track(self.run(requests), "Scoring", len(requests), console=console, disable=hidden):
            answers[number] = read(reply)
            self.cache_hook.add_partial(kind, asked[number], answers[number])
        return answers

    def scoring(self, context: list[int], continuation: list[int]) -> Request:
        if len(continuation) >= self.max_length:
            raise ConfigError(f"an answer of {len(continuation)} tokens does not fit max_model_len {self.max_length}")
        context = self._fitted(context, self.max_length - len(continuation))
        params = SamplingParams(max_tokens=0, prompt_logprobs=0, seed=0, detokenize=False)
        return replace(self.request(context + continuation, params), scored_from=len(context))

    def _generating(self, context: str, options: dict[str, Any], seed: int) -> Request:
        asked = dict(normalize_gen_kwargs(options, _DEFAULT_REPLY_TOKENS))
        stops, max_tokens = [stop for stop in asked.pop("until") if stop], asked.pop("max_gen_toks")
        asked.setdefault("temperature", float(asked["do_sample"]))
        del asked["do_sample"]
        refuse_unknown("generation_kwargs key", asked, _SAMPLING_KEYS)
        if max_tokens >= self.max_length:
            raise ConfigError(f"a reply of {max_tokens} tokens does not fit max_model_len {self.max_length}")
        prompt = self._fitted(self.tok_encode(context), self.max_length - max_tokens)
        return self.request(prompt, SamplingParams(max_tokens=max_tokens, stop=stops, seed=seed, **asked))

    def _fitted(self, context: list[int], room: int) -> list[int]:
        """As with lm-eval's own models, a context that is too long loses its beginning."""
        if len(context) > room and not self._has_truncated:
            self._has_truncated = True
            logger.warning("Some prompts do not fit max_model_len %d, and lose their beginning", self.max_length)
        return context[-room:] or [self.prefix_token_id]


def _likelihood(reply: Update) -> tuple[float, bool]:
    scores = [score for score in reply.prompt_scores or () if score is not None]
    return sum((score.logprob for score in scores), 0.0), all(score.rank == 1 for score in scores)


def _text(reply: Update) -> str:
    return reply.text
