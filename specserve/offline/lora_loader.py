"""Loads the adapters that calls of `LLM` ask for, in place of those that were used longest ago."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from specserve.checkpoint.peft import find_adapter
from specserve.config.checks import text
from specserve.engine.engine import Engine
from specserve.engine.messages import Request
from specserve.errors import RequestError
from specserve.offline.lora_request import LoRARequest
from specserve.process.interrupts import uninterrupted
from specserve.startup.lora_plan import LoraPlan

Loras = LoRARequest | Sequence[LoRARequest | None] | None


class LoraLoader:
    def __init__(self, engine: Engine, plan: LoraPlan | None, download_dir: str | None) -> None:
        self._engine, self._plan, self._download_dir = engine, plan, download_dir

    def batches(self, requests: Sequence[Request], loras: Loras) -> Iterator[list[Request]]:
        """Groups whose adapters fit into memory together. Each must have ended before the next is asked for.

        All adapters are checked before the first group.
        """
        names, asked = _names(len(requests), loras)
        named = [replace(request, lora=name) for request, name in zip(requests, names, strict=True)]
        if not asked:
            yield named
            return
        if self._plan is None:
            raise RequestError("lora_request needs an LLM with enable_lora=True", "lora_request")
        slots, pinned = self._engine.loras, {}
        for name, lora in asked.items():
            if lora.load_inplace or name not in slots:
                adapter = find_adapter(text("lora_path", lora.lora_path), self._download_dir)
                self._plan.updates_of(adapter)
                pinned[name] = adapter.pinned
        order = sorted(asked, key=lambda name: name not in slots)  # so that none loses its slot before it has run
        for first in range(0, len(order), slots.count):
            group = order[first : first + slots.count]
            for name in group:
                if name in pinned:
                    adapter = find_adapter(pinned[name])
                    with uninterrupted():  # a slot that is half written would pass for the new adapter
                        self._plan.load(self._engine, name, adapter)
                slots.touch(name)
            yield [request for request in named if request.lora in group or (request.lora is None and first == 0)]


def _names(count: int, loras: Loras) -> tuple[list[str | None], dict[str, LoRARequest]]:
    """Each request's name for its adapter in the engine, and the adapters by those names."""
    each = list(loras) if isinstance(loras, list | tuple) else [loras] * count
    if len(each) != count:
        raise RequestError(f"got {count} prompts but {len(each)} LoRA requests", "lora_request")
    names: list[str | None] = []
    asked = {}
    for lora in each:
        if lora is None:
            names.append(None)
        elif isinstance(lora, LoRARequest):
            name = repr((lora.lora_name, lora.lora_int_id, str(lora.lora_path)))
            names.append(name)
            asked[name] = lora
        else:
            raise RequestError(f"lora_request takes a LoRARequest, got {type(lora).__name__}", "lora_request")
    return names, asked
