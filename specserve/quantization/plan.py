"""Fills in what a recipe leaves open, from the model and the machine."""

import hashlib
import logging
from dataclasses import replace

import torch

from specserve.checkpoint.digests import file_digest
from specserve.checkpoint.scheme import MXFP4, NVFP4, Scheme, fitting_group_size
from specserve.errors import ConfigError
from specserve.models.checkpoint import Checkpoint
from specserve.quantization.recipe import FOUR_BIT_METHODS, MAX_CALIBRATION_TOKENS, PER_OUTPUT, Recipe

logger = logging.getLogger(__name__)

_FP4_SCHEMES = {"nvfp4": NVFP4, "mxfp4": MXFP4}
_DEFAULT_TOKENS = {"cpu": 32 * 512, "cuda": 128 * 1024}
_DEFAULT_LENGTH = {"cpu": 512, "cuda": 1024}


def require_unquantized(checkpoint: Checkpoint) -> None:
    """Some models are published only in quantized form, so there may be no original to start from."""
    if checkpoint.format:
        raise ConfigError(
            f"{checkpoint.name} is quantized already ({checkpoint.format.names[0]}); serve it as it is, "
            "or quantize a BF16 or FP16 checkpoint of the same model"
        )


def complete(recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
    has_gpu = recipe.device != "cpu" and torch.cuda.is_available()
    if recipe.device == "cuda" and not has_gpu:
        raise ConfigError("device is cuda, but torch sees no GPU")
    device, positions = "cuda" if has_gpu else "cpu", checkpoint.model_config.rope.max_positions
    length = recipe.seq_len or min(_DEFAULT_LENGTH[device], positions)
    if length > positions:
        raise ConfigError(f"seq_len is {length}, but the model has {positions} positions")
    samples = recipe.num_samples or max(1, _DEFAULT_TOKENS[device] // length)
    if samples * length > MAX_CALIBRATION_TOKENS:
        raise ConfigError(f"num_samples times seq_len is {samples * length}; the limit is {MAX_CALIBRATION_TOKENS}")
    return replace(
        recipe, device=device, seq_len=length, num_samples=samples, group_size=_group_size(recipe, checkpoint)
    )


def _group_size(recipe: Recipe, checkpoint: Checkpoint) -> int:
    widths = checkpoint.model_config.input_widths
    if recipe.format != "compressed-tensors":
        matrices = (matrix for layer in checkpoint.model_config.layers for matrix in layer.matrices.values())
        for size in (size for matrix in matrices for size in (matrix.inputs, matrix.outputs)):
            if size % 8:
                raise ConfigError(f"the format {recipe.format} cannot pack a width of {size}; use compressed-tensors")
    if fp4 := _FP4_SCHEMES.get(recipe.method):
        return _fp4_group_size(recipe, fp4, widths)
    fitting = fitting_group_size(widths) or PER_OUTPUT
    if recipe.group_size is None:
        if recipe.method in FOUR_BIT_METHODS and fitting == PER_OUTPUT:
            logger.warning("No group size divides the widths %s, so each output gets a single scale", widths)
        return fitting if recipe.method in FOUR_BIT_METHODS else PER_OUTPUT
    if any(width % recipe.group_size for width in widths):
        listed = ", ".join(map(str, sorted(set(widths))))
        raise ConfigError(
            f"group_size {recipe.group_size} does not divide the model's widths ({listed}); {fitting} fits"
        )
    return recipe.group_size


def _fp4_group_size(recipe: Recipe, scheme: Scheme, widths: list[int]) -> int:
    assert scheme.group_size
    fixed = f"the method {recipe.method} has groups of {scheme.group_size}"
    if recipe.group_size not in (None, scheme.group_size):
        raise ConfigError(f"{fixed}; leave group_size out")
    if odd := [width for width in widths if width % scheme.group_size]:
        raise ConfigError(f"{fixed}, which do not divide this model's width of {odd[0]}; use the method auto")
    return scheme.group_size


def scheme_of(recipe: Recipe, checkpoint: Checkpoint) -> Scheme | None:
    if recipe.method in _FP4_SCHEMES:
        return _FP4_SCHEMES[recipe.method]
    if recipe.method == "none":
        return None
    return Scheme(
        bits=4 if recipe.method in FOUR_BIT_METHODS else 8,
        group_size=None if recipe.group_size == PER_OUTPUT else recipe.group_size,
        symmetric=bool(recipe.symmetric),
        is_float=recipe.method == "fp8",
        scale_dtype=checkpoint.dtype() if recipe.format == "compressed-tensors" else torch.float16,
        lowest_zero=int(recipe.format == "gptq"),  # it stores one less
    )


def weights_digest(checkpoint: Checkpoint) -> str:
    """SHA-256 over those of config.json and of each file of weights, in the order of their names."""
    paths = (checkpoint.config_folder / "config.json", *checkpoint.tensors.files)
    return hashlib.sha256(b"".join(bytes.fromhex(file_digest(path)) for path in paths)).hexdigest()
