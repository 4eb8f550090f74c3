"""The engine as an lm-eval model. Importing this module registers it under the name `specserve`."""

import logging
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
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

from specserve.config.checks import boolean, integer, mapping, refuse_unknown, text
from specserve.config.engine import EngineConfig
from specserve.config.lora import sole_adapter
from specserve.engine.engine import Engine
from specserve.engine.input_processor import InputProcessor
from specserve.engine.messages import Request, Update
from specserve.errors import ConfigError
from specserve.sampling_params import SamplingParams
from specserve.server.settings import split_chat_settings
from specserve.startup.start import start_engine
from specserve_eval.replies import ReasoningFilter, Reply

logger = logging.getLogger(__name__)

# The choices of a question share the whole blocks of their context, so small blocks share the most.
SHARING_BLOCK_SIZE = 8
DEFAULT_REPLY_TOKENS = 256
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "skip_special_tokens")
_WITHOUT_EFFECT = ("batch_size", "max_batch_size", "device")  # lm-eval's command line passes these to every model

Pair = tuple[tuple[str, str], list[int], list[int]]  # context and continuation as text, then each as tokens


@register_model("specserve")
class SpecserveLM(TemplateLM):  # type: ignore[misc]
    def __init__(
        self,
        pretrained: str | Engine,
        use_tqdm: bool = True,
        *,
        add_bos_token: bool | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: Mapping[str, Any] | str | None = None,
        max_gen_toks: int = DEFAULT_REPLY_TOKENS,
        **settings: Any,
    ) -> None:
        """`pretrained` is a hub id or a folder, and the settings are the engine and chat flags of `specserve serve`.

        The other keywords mean what they do for lm-eval's own models.
        """
        super().__init__()
        chat, settings = split_chat_settings(settings)
        variables = chat.default_chat_template_kwargs | mapping("chat_template_args", chat_template_args)
        if enable_thinking is not None:
            variables["enable_thinking"] = boolean("enable_thinking", enable_thinking)
        self._variables = variables
        self._adds_bos = None if add_bos_token is None else boolean("add_bos_token", add_bos_token)
        self.max_gen_toks = integer("max_gen_toks", max_gen_toks, 1, 2**20)
        if not isinstance(pretrained, Engine):
            usual = {"block_size": SHARING_BLOCK_SIZE, "max_model_len": settings.pop("max_length", None)}
            if (adapter := settings.pop("lora_local_path", None)) is not None:  # as for lm-eval's model of vLLM
                usual["lora_modules"] = {"adapter": adapter}
            given = {name: value for name, value in settings.items() if name not in _WITHOUT_EFFECT}
            pretrained = start_engine(
                EngineConfig.from_settings(usual | given | {"model": pretrained}).for_large_batches()
            )
        self.engine, self._show_progress = pretrained, use_tqdm
        self.lora = sole_adapter(self.engine.info.loras)
        tokenizer = self.engine.tokenizer
        self.tokenizer = tokenizer.transformers
        self.max_length = self.engine.info.limits.max_model_len
        self._input_processor = InputProcessor(self.engine.info, tokenizer)
        self._filter = ReasoningFilter.of(chat.reasoning_parser, tokenizer.template_text)
        if think_end_token is not None:
            closer = think_end_token if isinstance(think_end_token, str) else tokenizer.token_text(think_end_token)
            self._filter = self._filter.ending_with(text("think_end_token", closer))
        self._has_truncated = self._has_chats = False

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
        self._has_chats = True
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return self.engine.tokenizer.render_chat_repeatably(chat_history, self._variables, **options)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokenizer = self.engine.tokenizer
        if add_special_tokens is not None or self._adds_bos is False:
            return tokenizer.encode(string, bool(add_special_tokens))
        tokens, bos = tokenizer.encode_with_one_bos(string), self.tokenizer.bos_token_id
        return [bos, *tokens] if self._adds_bos and bos is not None and tokens[:1] != [bos] else tokens

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        scores: list[tuple[float, bool]] = super().loglikelihood(requests, disable_tqdm)
        return scores

    def _loglikelihood_tokens(self, requests: list[Pair], **_: Any) -> list[tuple[float, bool]]:
        scoring = [self.scoring(context, continuation) for _, context, continuation in requests]
        scores = ((number, _likelihood(reply)) for number, reply in self.run(scoring))
        return self._collect("loglikelihood", [texts for texts, *_ in requests], scores)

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
        asked = [request.args for request in requests]
        texts = ((number, reply.text) for number, reply in self.replies(asked, self._has_chats))
        return self._collect("generate_until", asked, texts)

    def replies(self, asked: Sequence[tuple[str, dict[str, Any]]], is_chat: bool) -> Iterator[tuple[int, Reply]]:
        """For each context with its generation_kwargs, as they finish. Stop strings count only after the reasoning."""
        filters = [self._filter.after(context, is_chat) for context, _ in asked]
        requests, repeats = [], Counter[str]()
        for (context, options), own in zip(asked, filters, strict=True):
            shown = frozenset(self._input_processor.marker_tokens(own.reasoning.markers).values())
            requests.append(replace(self._generating(context, options, seed=repeats[context]), shown_tokens=shown))
            repeats[context] += 1
        # The engine's stops save time, so they are kept until a model has shown that it reasons.
        pending = {number: not own.is_expected for number, own in enumerate(filters)}
        while pending:
            numbers, batch = list(pending), [_stopping(requests[at], may_stop) for at, may_stop in pending.items()]
            pending = {}
            for index, whole in self.run(batch):
                number = numbers[index]
                if isinstance(whole.stop_reason, str) and filters[number].is_in(whole.text):
                    pending[number] = False
                else:
                    yield number, _reply(whole, filters[number], requests[number].params.stop or ())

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
                    engine.add(replace(entry[1], lora=self.lora))
                if not numbers:
                    return
                for update in engine.step():
                    if (reply := replies.setdefault(update.request_id, update)) is not update:
                        reply.absorb(update)
                    if update.finish_reason:
                        yield numbers.pop(update.request_id), replies.pop(update.request_id)
        finally:
            engine.cancel(set(numbers))

    def _collect(self, kind: str, asked: list[Any], numbered: Iterator[tuple[int, Any]]) -> list[Any]:
        answers: list[Any] = [None] * len(asked)
        console, hidden = Console(stderr=True), not self._show_progress
        for number, answer in track(numbered, "Scoring", len(asked), console=console, disable=hidden):
            answers[number] = answer
            self.cache_hook.add_partial(kind, asked[number], answer)
        return answers

    def scoring(self, context: list[int], continuation: list[int]) -> Request:
        if len(continuation) >= self.max_length:
            raise ConfigError(f"an answer of {len(continuation)} tokens does not fit max_model_len {self.max_length}")
        context = self._fitted(context, self.max_length - len(continuation))
        params = SamplingParams(max_tokens=0, prompt_logprobs=0, seed=0, detokenize=False)
        return replace(self.request(context + continuation, params), scored_from=len(context))

    def _generating(self, context: str, options: dict[str, Any], seed: int) -> Request:
        asked = dict(normalize_gen_kwargs(options, self.max_gen_toks))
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


def _stopping(request: Request, may_stop: bool) -> Request:
    params = request.params if may_stop else replace(request.params, stop=[])
    return replace(request, id=uuid.uuid4().hex, params=params)


def _reply(whole: Update, reasoning: ReasoningFilter, stops: Iterable[str]) -> Reply:
    answer = reasoning.answer(whole.text)
    ends = [answer.index(stop) for stop in stops if stop in answer]
    return Reply(answer[: min(ends, default=None)], is_cut_off=whole.finish_reason == "length" and not ends)
