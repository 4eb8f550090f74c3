"""One decoder layer in plain torch, cut at the inputs of its matrices.

transformers' own layers are not used, because their signatures change between releases.
"""

from collections.abc import Mapping

import torch
from accelerate import init_empty_weights
from accelerate.utils import set_module_tensor_to_device
from torch import nn

from specserve_quant.layer_shape import ATTENTION_NORM, DOWN, GATE, KEY, MLP_NORM, OUTPUT, QUERY, UP, VALUE, LayerShape
from specserve_quant.tensors import TensorReader


class Layer(nn.Module):
    """In FP32. Activations are [windows, positions, width]."""

    def __init__(self, shape: LayerShape, rope_table: torch.Tensor) -> None:
        """Holds no weights until `load`."""
        super().__init__()
        self.shape, self._rope_table = shape, rope_table
        self.self_attn, self.mlp = nn.Module(), nn.Module()
        norms = dict.fromkeys((ATTENTION_NORM, MLP_NORM), shape.hidden_size)
        norms |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm") * shape.qk_norm, shape.head_dim)
        with init_empty_weights():
            for name, matrix in shape.matrices.items():
                self.set_submodule(name, nn.Linear(*matrix, device="meta"))
            for name, width in norms.items():
                self.set_submodule(name, nn.RMSNorm(width, shape.norm_eps))
        self.requires_grad_(False)

    def check(self, tensors: TensorReader, prefix: str) -> dict[str, torch.Tensor]:
        """The layer's tensors as they are stored. Nothing is read from the disk until they are used."""
        return {name: tensors.read(f"{prefix}.{name}", *empty.shape) for name, empty in self.named_parameters()}

    def load(self, stored: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in stored.items():
            set_module_tensor_to_device(self, name, self._rope_table.device, tensor.to(torch.float32, copy=True))

    def run(self, name: str, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.get_submodule(name)(x)
        return result

    def heads(self, normed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Rotated queries, rotated keys and values, each [windows, heads, positions, head_dim]."""
        queries, keys, values = (
            self.run(name, normed).unflatten(-1, (-1, self.shape.head_dim)).transpose(1, 2)
            for name in (QUERY, KEY, VALUE)
        )
        if self.shape.qk_norm:
            queries, keys = self.run("self_attn.q_norm", queries), self.run("self_attn.k_norm", keys)
        return self._rotate(queries), self._rotate(keys), values

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        length, window, mask = queries.shape[2], self.shape.window, None
        if window and window < length:
            mask = torch.ones(length, length, dtype=torch.bool, device=queries.device).tril().triu(1 - window)
        attended = nn.functional.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=mask is None, enable_gqa=True
        )
        return attended.transpose(1, 2).flatten(2)

    def activate(self, normed: torch.Tensor) -> torch.Tensor:
        return nn.functional.silu(self.run(GATE, normed), inplace=True).mul_(self.run(UP, normed))

    def after_attention(self, stream: torch.Tensor) -> torch.Tensor:
        return stream + self.run(OUTPUT, self.attend(*self.heads(self.run(ATTENTION_NORM, stream))))

    def after_mlp(self, stream: torch.Tensor) -> torch.Tensor:
        return stream + self.run(DOWN, self.activate(self.run(MLP_NORM, stream)))

    def _rotate(self, heads: torch.Tensor) -> torch.Tensor:
        cos, sin = self._rope_table[: heads.shape[2]].chunk(2, dim=-1)
        low, high = heads.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
