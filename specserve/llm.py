"""The engine in the caller's process, behind vLLM's `LLM` interface."""

import hashlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import Progress

from specserve.config.engine import EngineConfig
from specserve.config.speculation import DrafterSource
from specserve.engine.input_processor import InputProcessor
from specserve.engine.messages import Request, Update, join_updates
from specserve.errors import RequestError
from specserve.offline.lora_loader import LoraLoader, Loras
from specserve.offline.metrics import Metric
from specserve.offline.recorder import MetricsRecorder
from specserve.outputs import CompletionOutput, Logprob, RequestOutput
from specserve.process.interrupts import uninterrupted
from specserve.sampling_params import SamplingParams
from specserve.speculation.drafter import Drafter
from specserve.startup.start import start_engine_with_swapper
from specserve_kernels.sampling import TokenScore

Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None

_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}


class _EncodedPrompt(NamedTuple):
    text: str | None
    tokens: Sequence[int]
    scope: bytes = b""


class LLM:
    def __init__(self, model: str, *, drafters: Sequence[Drafter] = (), **settings: Any) -> None:
        """`model` is a hub id or a folder. The settings are the engine flags of `specserve serve`."""
        config = EngineConfig.from_settings({"model": model, **settings})
        self._engine, self._swapper = start_engine_with_swapper(config, drafters=drafters)
        self._input_processor = InputProcessor(self._engine.info, self._engine.tokenizer, config.seed)
        self._loras = LoraLoader(self._engine, self._swapper.target.lora, config.download_dir)
        self._metrics = MetricsRecorder(config.model)
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
    ) -> list[RequestOutput]:
        """Completes one prompt or many: text, token ids, a `TextPrompt` or a `TokensPrompt`."""
        is_one = isinstance(prompts, str | Mapping) or (len(prompts) > 0 and isinstance(prompts[0], int))
        many: Any = [prompts] if is_one else prompts
        return self._run([self._read_prompt(prompt) for prompt in many], sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or many, through the model's chat template."""
        options: dict[str, Any] = {
            "chat_template": chat_template,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        conversations: Sequence[Any] = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        texts = [
            self._input_processor.render_chat(conversation, chat_template_kwargs, **options)
            for conversation in conversations
        ]
        prompts = [_EncodedPrompt(text, self._input_processor.encode(text, add_special_tokens=False)) for text in texts]
        return self._run(prompts, sampling_params, lora_request, use_tqdm)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._engine.tokenizer.transformers

    def get_default_sampling_params(self) -> SamplingParams:
        """The checkpoint's own defaults, which a call without `sampling_params` uses."""
        return SamplingParams(**self._engine.info.sampling_defaults)

    def get_metrics(self) -> list[Metric]:
        """The counters, gauges and histograms since the start, under the names that a server exports."""
        with self._lock:
            return self._metrics.snapshot(self._engine.stats())

    def reset_prefix_cache(self) -> bool:
        with self._lock:
            self._engine.reset_prefix_cache()
        return True

    def load_drafter(self, drafter: str | os.PathLike[str] | None = None, *, method: str = "auto") -> None:
        """Replaces the drafter with weights by a folder or a hub id. If that cannot be used, the old one stays.

        The methods `mtp` and `self` need no folder, and `none` leaves only the drafters without weights.
        """
        source = DrafterSource(os.fspath(drafter) if isinstance(drafter, os.PathLike) else drafter, method)
        with self._lock:
            loaded = self._swapper.load(source)
            with uninterrupted():
                self._swapper.swap(loaded)

    def _read_prompt(self, prompt: Prompt) -> _EncodedPrompt:
        if isinstance(prompt, Mapping):
            return self._read_prompt_fields({key: value for key, value in prompt.items() if value is not None})
        if isinstance(prompt, str):
            return _EncodedPrompt(prompt, self._input_processor.encode(prompt, add_special_tokens=True))
        if not isinstance(prompt, Sized):
            raise RequestError(f"a prompt is text or a list of token ids, got {prompt!r}", "prompt")
        return _EncodedPrompt(None, prompt)

    def _read_prompt_fields(self, fields: dict[str, Any]) -> _EncodedPrompt:
        content, salt = fields.get("prompt_token_ids", fields.get("prompt")), fields.get("cache_salt", "")
        if content is None or fields.keys() - _PROMPT_KEYS:
            raise RequestError(f"a prompt holds prompt or prompt_token_ids, got {list(fields)}", "prompt")
        if not isinstance(salt, str):
            raise RequestError(f"cache_salt must be a string, got {type(salt).__name__}", "cache_salt")
        scope = hashlib.sha256(salt.encode(errors="surrogatepass")).digest() if salt else b""
        encoded = self._read_prompt(content)
        return _EncodedPrompt(fields.get("prompt", encoded.text), encoded.tokens, scope)

    def _run(
        self, prompts: Sequence[_EncodedPrompt], params: Params, loras: Loras, show_progress: bool
    ) -> list[RequestOutput]:
        if params is None or isinstance(params, SamplingParams):
            params = [params or self.get_default_sampling_params()] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"got {len(prompts)} prompts but {len(params)} sampling params", "sampling_params")
        requests = [self._request(prompt, own) for prompt, own in zip(prompts, params, strict=True)]

        updates: list[Update] = []
        with self._lock, Progress(console=Console(stderr=True), disable=not show_progress) as progress:
            bar = progress.add_task("Generating", total=sum(request.params.n for request in requests))
            self._metrics.begin_call(requests)
            try:
                for batch in self._loras.batches(requests, loras):
                    for update in self._updates(batch):
                        updates.append(update)
                        progress.advance(bar, update.finish_reason is not None)
            finally:  # an interrupted call leaves nothing behind for the next
                self._engine.cancel({request.id for request in requests})
        replies = zip(prompts, requests, join_updates(requests, updates), strict=True)
        return [self._output(prompt.text, request, choices) for prompt, request, choices in replies]

    def _updates(self, requests: Sequence[Request]) -> Iterator[Update]:
        for request in requests:
            self._engine.add(request)
        while not self._engine.is_idle:
            with uninterrupted():
                self._metrics.record_starts(self._engine.schedule())
                step = self._engine.step()
                self._metrics.record_step(step, self._engine.stats())
            yield from step

    def _request(self, prompt: _EncodedPrompt, params: SamplingParams) -> Request:
        # As in vLLM's LLM, and unlike the API, a reply that reaches the end of the context ends there with "length".
        if params.max_tokens and len(prompt.tokens) + params.max_tokens > self._engine.info.limits.max_model_len:
            params = replace(params, max_tokens=None)
        return self._input_processor.request(prompt.tokens, params, scope=prompt.scope)

    def _output(self, text: str | None, request: Request, choices: list[Update]) -> RequestOutput:
        scored = request.params.logprobs is not None
        outputs = [
            CompletionOutput(
                index=choice.index,
                text=choice.text,
                token_ids=choice.tokens,
                cumulative_logprob=sum(score.logprob for score in choice.scores) if scored else None,
                logprobs=[self._logprobs(score) for score in choice.scores] if scored else None,
                finish_reason=choice.finish_reason,
                stop_reason=choice.stop_reason,
            )
            for choice in choices
        ]
        scores = choices[0].prompt_scores
        prompt_logprobs = (
            None if scores is None else [None if score is None else self._logprobs(score) for score in scores]
        )
        return RequestOutput(request.id, text, list(request.prompt), prompt_logprobs, outputs, choices[0].num_cached)

    def _logprobs(self, score: TokenScore) -> dict[int, Logprob]:
        text_of = self._engine.tokenizer.token_text
        return {token: Logprob(logprob, rank, text_of(token)) for token, logprob, rank in score.ranked()}
