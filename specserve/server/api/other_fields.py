"""The fields of OpenAI's and vLLM's requests that no body declares. A dot leads into an object.

To ignore one that would change the reply is to pass off a wrong reply as a success, so those are refused. Names that
neither API has are ignored, as in vLLM.
"""

from collections.abc import Mapping
from functools import reduce
from typing import Any

from specserve.errors import RequestError

# Each field with the values, beside null, that ask for nothing.
Refusals = Mapping[str, tuple[Any, ...]]

REFUSED_IN_PROMPTS: Refusals = {
    "chat_template": (),
    "functions": ([],),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "prompt_embeds": (),
    "truncate_prompt_tokens": (),
}
REFUSED_IN_GENERATION: Refusals = {
    **REFUSED_IN_PROMPTS,
    "audio": (),
    "ec_transfer_params": ({},),
    "function_call": ("none",),
    "kv_transfer_params": ({},),
    "logprob_token_ids": ([],),
    "lora_request": (),
    "modalities": (["text"],),
    "moderation": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_weight_versions": (False,),
    "structured_outputs.disable_additional_properties": (False,),
    "structured_outputs.structural_tag": (),
    "structured_outputs.whitespace_pattern": (),
    "suffix": ("",),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    "web_search_options": (),
}
REFUSED_IN_RESPONSES: Refusals = {
    **REFUSED_IN_GENERATION,
    "context_management": ([],),
    "enable_response_messages": (False,),
    "image": (),
    "n": (1,),
    "prompt_logprobs": (),
    "reasoning.context": ("auto",),
    "reasoning.experimental": ({},),
    "reasoning.generate_summary": ("auto",),
    "reasoning.mode": ("standard",),
    "reasoning.summary": ("auto",),
    "text.verbosity": ("medium",),
}
NEEDING_STATE: Refusals = {
    "background": (False,),
    "conversation": ("",),
    "previous_input_messages": ([],),
    "prompt": ("", {}),
}


def refuse(fields: object, refusals: Refusals, advice: str = "") -> None:
    for path, neutral in refusals.items():
        value = reduce(
            lambda outer, name: outer.get(name) if isinstance(outer, dict) else None, path.split("."), fields
        )
        if value is not None and value not in neutral:
            raise RequestError(f"{path} is not supported{advice}", path.partition(".")[0])
