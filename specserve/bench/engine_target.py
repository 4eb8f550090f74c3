"""The engine in this process, with no HTTP in between."""

import time
from collections import deque
from dataclasses import replace
from itertools import cycle
from typing import Any

from specserve.bench.measurements import Run, Speculation, Timing
from specserve.bench.prompt_file import Messages
from specserve.bench.workloads import Workload
from specserve.config.engine import EngineConfig
from specserve.engine.input_processor import InputProcessor
from specserve.engine.messages import Request
from specserve.models.loaded import LoadedModel
from specserve.sampling_params import SamplingParams
from specserve.startup.start import start_engine


class EngineTarget:
    def __init__(
        self, config: EngineConfig, synthetic_acceptance: float | None = None, loaded: LoadedModel | None = None
    ) -> None:
        self.name = f"{config.model} in process"
        if config.has_dummy_weights:
            self.name += ", random weights"
        self.engine = start_engine(config, loaded.backend if loaded else None, loaded=loaded)
        if adapters := len(self.engine.info.loras):
            self.name += f", {adapters} LoRA adapter{'s in turn' if adapters > 1 else ''}"
        if synthetic_acceptance is not None:
            self.name += f", synthetic acceptance {synthetic_acceptance:g}"
            self.engine.runner.impose_acceptance(synthetic_acceptance)
        self._input_processor = InputProcessor(self.engine.info, self.engine.tokenizer, config.seed)

    def run(self, workload: Workload) -> Run:
        engine = self.engine
        unsent = deque(self.requests(workload))
        before = self._counters()
        timings: dict[str, Timing] = {}
        in_flight = 0
        while unsent or in_flight:
            while unsent and in_flight < workload.concurrency:
                request = unsent.popleft()
                timings[request.id] = Timing(time.perf_counter(), prompt_tokens=len(request.prompt))
                engine.add(request)
                in_flight += 1
            for update in engine.step():
                timing = timings[update.request_id]
                timing.finished = time.perf_counter()
                timing.first_token = timing.first_token or timing.finished
                timing.output_tokens += len(update.tokens)
                in_flight -= update.finish_reason is not None
        counts = self._counters().since(before)
        return Run(list(timings.values()), counts.accepted.total(), counts)

    def forget_prefixes(self) -> bool:
        self.engine.reset_prefix_cache()
        return True

    def _counters(self) -> Speculation:
        stats = self.engine.stats()
        return Speculation(stats.drafted, stats.accepted, stats.decode_seconds, stats.plain_decode_seconds)

    def requests(self, workload: Workload) -> list[Request]:
        """They take the engine's LoRA adapters in turn."""
        pairs = zip(workload.prompts, cycle(self.engine.info.loras or [None]))
        return [replace(self.request(messages, workload), lora=lora) for messages, lora in pairs]

    def request(self, messages: Messages, workload: Workload) -> Request:
        is_chat = self.engine.tokenizer.has_chat_template
        if is_chat:
            text = self._input_processor.render_chat(messages, add_generation_prompt=True)
        else:
            text = "".join(f"{message.get('content')}\n\n" for message in messages)
        asked: dict[str, Any] = {
            "temperature": workload.temperature,
            "max_tokens": workload.max_tokens,
            "ignore_eos": workload.ignore_eos,
            "max_spec_tokens": workload.max_spec_tokens,
        }
        params = SamplingParams(**self.engine.info.sampling_defaults | asked)
        return self._input_processor.request(self._input_processor.encode(text, add_special_tokens=not is_chat), params)
