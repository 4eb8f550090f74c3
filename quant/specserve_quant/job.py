"""What one pass over a model makes of it."""

from dataclasses import dataclass
from typing import Any

from specserve.checkpoint.formats import WRITERS, compressed_tensors
from specserve.checkpoint.formats.base import Writer
from specserve.checkpoint.scheme import Scheme
from specserve.models.naming import HEAD
from specserve_quant import stored_form
from specserve_quant.layer_weights import layer_prefix
from specserve_quant.methods.solver import Method
from specserve_quant.source_model import SourceModel


@dataclass(frozen=True)
class Job:
    source: SourceModel
    method: Method
    scheme: Scheme | None  # None leaves the weights as they are
    format: str
    calibrates_kv: bool
    damping: float | None  # None fits it to each matrix
    quantizes_head: bool = False
    in_8_bits: frozenset[str] = frozenset()  # the matrices that get `wide_scheme`, by our full names
    keeps_noise: bool = False

    @property
    def writer(self) -> Writer:
        return WRITERS[self.format]

    @property
    def wide_scheme(self) -> Scheme:
        """That of the method int8."""
        assert self.scheme
        return Scheme(8, scale_dtype=self.scheme.scale_dtype)

    def scheme_of(self, matrix: str) -> Scheme:
        assert self.scheme
        return self.wide_scheme if matrix in self.in_8_bits else self.scheme

    def layer_schemes(self, index: int) -> dict[str, Scheme]:
        """By the names within the layer."""
        matrices = self.source.config.layers[index].matrices if self.scheme else ()
        return {name: self.scheme_of(f"{layer_prefix(index)}.{name}") for name in matrices}

    def config(self) -> dict[str, Any]:
        """The quantization_config of the result."""
        model, naming = self.source.config, self.source.naming
        config = self.writer.config(self.scheme) if self.scheme else compressed_tensors.config(None)
        plain = stored_form.plain_modules(model, naming, has_plain_head=not self.quantizes_head)
        if plain != [HEAD]:  # which every format leaves alone as it is
            config |= self.writer.skipping(plain)
        if self.quantizes_head and HEAD not in self.in_8_bits:  # to vLLM, a head is not of the class Linear
            config["config_groups"]["group_0"]["targets"] += stored_form.targets(model, naming, [HEAD])
        if self.in_8_bits:
            targets = stored_form.targets(model, naming, self.in_8_bits)
            config["config_groups"]["group_1"] = compressed_tensors.config_group(self.wide_scheme, targets)
        return config | ({"kv_cache_scheme": compressed_tensors.KV_CACHE_SCHEME} if self.calibrates_kv else {})
