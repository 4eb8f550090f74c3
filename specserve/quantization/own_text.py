"""Calibration text that the model writes itself, so that it resembles what the model will be asked to produce."""

import gc
import logging
import random
from collections.abc import Iterator
from itertools import cycle, islice

import torch

from specserve import sample_text
from specserve.config.limits import size_text
from specserve.errors import RequestError
from specserve.llm import LLM
from specserve.models.checkpoint import Checkpoint
from specserve.process import host
from specserve.process.logs import without_start_up_log
from specserve.quantization.calibration import cut_windows
from specserve.sampling_params import SamplingParams
from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.reference.recurrent import ReferenceRecurrentOps

logger = logging.getLogger(__name__)

_REPLY_TOKENS = 256
_PIECE_TOKENS = 64
_REPLIES_AT_ONCE = 32
_LARGEST_CACHE = 2 << 30
_SPARE_MEMORY = 1 << 30
_FEWEST_STATES = 4


def write_calibration(
    checkpoint: Checkpoint, num_samples: int, seq_len: int, seed: int, device: str = "cpu"
) -> tuple[torch.Tensor, str]:
    """The windows, and where their text came from."""
    windows = _write(checkpoint, _prompts(checkpoint), num_samples, seq_len, seed, device)
    if windows is not None:
        return windows, "written by the model"
    logger.warning("A little bundled text stands in. A file of your own (--calibration) will give a better result.")
    return cut_windows(_bundled(checkpoint), checkpoint, num_samples, seq_len, "the bundled text"), "bundled text"


def write_more(checkpoint: Checkpoint, given: torch.Tensor, num_samples: int, seed: int, device: str) -> torch.Tensor:
    """Windows as long as those given: continuations of pieces of them, and replies to the bundled prompts."""
    shuffled = random.Random(seed)
    pieces = [piece.tolist() for window in given for piece in window.split(_PIECE_TOKENS)]
    bundled = _prompts(checkpoint)
    shuffled.shuffle(pieces)
    shuffled.shuffle(bundled)
    turns = zip(cycle(pieces[0::2]), cycle(pieces[1::2] or pieces), cycle(bundled))
    prompts = [prompt for turn in islice(turns, max(len(pieces), len(bundled))) for prompt in turn]
    windows = _write(checkpoint, prompts, num_samples, given.shape[1], seed, device)
    return given[:0] if windows is None else windows


def _write(
    checkpoint: Checkpoint, prompts: list[list[int]], num_samples: int, seq_len: int, seed: int, device: str
) -> torch.Tensor | None:
    """None if the model does not fit into memory."""
    model_config = checkpoint.model_config
    weights = model_config.layer_parameters + model_config.vocab_parameters * checkpoint.dtype().itemsize
    room = _free_memory(device) - weights - _SPARE_MEMORY
    cache = _cache_bytes(checkpoint, room)
    if cache > room:
        logger.warning("The model needs %s to write calibration text.", size_text(weights + cache + _SPARE_MEMORY))
        return None

    logger.info("The model is writing %d tokens of calibration text", num_samples * seq_len)
    with without_start_up_log():
        llm = LLM(
            str(checkpoint.folder),
            quantization="int8",
            kv_cache_memory_bytes=cache,
            max_num_seqs=_REPLIES_AT_ONCE,
            spec_method="none",
            device=device,
            threads=torch.get_num_threads(),
        )
    longest = model_config.rope.max_positions // 2
    documents = _written(llm, [prompt[-longest:] for prompt in prompts], num_samples * seq_len, seed)
    windows = cut_windows(documents, checkpoint, num_samples, seq_len, "the model")
    del llm, documents
    gc.collect()  # the engine's memory is needed for the layers
    return windows


def _cache_bytes(checkpoint: Checkpoint, room: int) -> int:
    """Recurrent states are large, so fewer replies are written at once where those of all do not fit."""
    model_config, dtype = checkpoint.model_config, checkpoint.dtype()
    token_bytes = sum(spec.bytes_per_token for spec in model_config.cache_specs(dtype))
    kv = min(_LARGEST_CACHE, _REPLIES_AT_ONCE * 2 * _REPLY_TOKENS * token_bytes)
    if not (spec := model_config.state_spec()):
        return kv
    state = len(model_config.recurrent_layers) * ReferenceRecurrentOps().layer_bytes(spec, dtype, 0)
    # The engine keeps one state for itself, and gives the states at most three quarters of the cache.
    ample = (1 + _REPLIES_AT_ONCE) * state * 4 // 3
    return kv + max(_FEWEST_STATES * state, min(ample, room - kv))


def _free_memory(device: str) -> int:
    if device == "cpu":
        return host.available_memory()
    return CudaDevice.current().wait_and_measure_memory().free - _SPARE_MEMORY  # a GPU's buffers are larger


def _prompts(checkpoint: Checkpoint) -> list[list[int]]:
    """Two requests in the model's chat format to each opening of a document."""
    tokenizer, texts = checkpoint.tokenizer, sample_text.read()

    def asked(request: str) -> list[int]:
        try:
            text = tokenizer.render_chat_repeatably([{"role": "user", "content": request}], add_generation_prompt=True)
        except RequestError:  # no chat model
            return tokenizer.encode(f"{request}\n\n", add_special_tokens=True)
        return tokenizer.encode(text, add_special_tokens=False)

    prompts = [*map(asked, texts.requests)]
    for index, opening in enumerate(texts.openings):
        prompts.insert(3 * index, tokenizer.encode(opening, add_special_tokens=True))
    return [[token for token in prompt if token < checkpoint.num_tokens] for prompt in prompts]


def _written(llm: LLM, prompts: list[list[int]], wanted: int, seed: int) -> Iterator[list[int]]:
    numbered = enumerate(cycle(prompts))
    while wanted > 0:
        numbers, batch = zip(*islice(numbered, min(_REPLIES_AT_ONCE, wanted // _REPLY_TOKENS + 1)), strict=True)
        params = [SamplingParams(max_tokens=_REPLY_TOKENS, seed=(seed << 24) + number) for number in numbers]
        for output in llm.generate(batch, params):
            document = [*output.prompt_token_ids, *output.outputs[0].token_ids]
            wanted -= len(document)
            yield document


def _bundled(checkpoint: Checkpoint) -> list[list[int]]:
    passages = [checkpoint.tokenizer.encode(text, add_special_tokens=True) for text in sample_text.read().passages]
    return passages + _prompts(checkpoint)
