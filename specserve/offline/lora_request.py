"""How a caller of `LLM` asks for a LoRA adapter."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """The first three fields together identify an adapter. It is read once, unless `load_inplace` is set."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]  # a PEFT folder or a hub id
    base_model_name: str | None = None  # without effect
    load_inplace: bool = False
