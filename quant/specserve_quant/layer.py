"""One decoder layer in plain torch, cut at the inputs of its matrices.

transformers' own layers are not used, because their signatures change between releases.
"""

from collections.abc import Mapping

import torch
from accelerate import init_empty_weights
from accelerate.utils import set_module_tensor_to_device
from torch import nn

from specserve.checkpoint.tensors import TensorReader
from specserve.models import layer_shape as parts
from specserve.models.layer_shape import LayerShape, MlpNames
from specserve.models.naming import Naming

Heads = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class Layer(nn.Module):
    """In FP32. Activations are [windows, positions, width]."""

    def __init__(self, shape: LayerShape, rope_table: torch.Tensor) -> None:
        """Holds no weights until `load`."""
        super().__init__()
        self.shape, self._rope_table = shape, rope_table
        router = {parts.ROUTER: (shape.hidden_size, shape.experts.count, False)} if shape.experts else {}
        with init_empty_weights():
            for name, matrix in {**shape.matrices, **router}.items():
                self._put(name, nn.Linear(*matrix, device="meta"))
            for name, norm in shape.norms.items():
                self._put(name, nn.RMSNorm(*norm))
        self.requires_grad_(False)

    def _put(self, name: str, module: nn.Module) -> None:
        parent: nn.Module = self
        *path, last = name.split(".")
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = parent.get_submodule(step)
        parent.add_module(last, module)

    def check(self, tensors: TensorReader, prefix: str, naming: Naming) -> dict[str, torch.Tensor]:
        """The layer's tensors as they are stored. Nothing is read from the disk until they are used."""
        stored = {}
        for name, empty in self.named_parameters():
            module, _, kind = name.rpartition(".")
            is_matrix = module in self.shape.matrices
            holder, rows, own = naming.holder(self.shape, module) if is_matrix else (module, len(empty), slice(None))
            stored[name] = tensors.read(f"{naming(f'{prefix}.{holder}')}.{kind}", rows, *empty.shape[1:])[own]
        return stored

    def load(self, stored: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in stored.items():
            set_module_tensor_to_device(self, name, self._rope_table.device, tensor.to(torch.float32, copy=True))
        for name in self.shape.norms:
            self.weight(name).add_(self.shape.norm_offset)

    def weight(self, name: str) -> torch.Tensor:
        return self.get_parameter(f"{name}.weight")

    def run(self, name: str, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.get_submodule(name)(x)
        return result

    def run_norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        """Passes `x` through if the layer has no such norm."""
        return self.run(name, x) if name in self.shape.norms else x

    def low_query(self, normed: torch.Tensor) -> torch.Tensor:
        return self.run(parts.LOW_QUERY_NORM, self.run(parts.QUERY_DOWN, normed))

    def latent(self, normed: torch.Tensor) -> torch.Tensor:
        assert self.shape.latent
        return self.run(parts.LATENT_NORM, self.run(parts.LATENT_DOWN, normed)[..., : self.shape.latent.rank])

    def heads(self, normed: torch.Tensor) -> Heads:
        """Rotated queries, rotated keys and values, each [windows, heads, positions, width]."""
        if self.shape.latent:
            return self._latent_heads(normed, self.shape.latent)
        queries, keys, values = (
            _by_head(self.run(name, normed), self.shape.head_dim) for name in self.shape.attention_readers
        )
        queries, keys = self.run_norm(parts.QUERY_NORM, queries), self.run_norm(parts.KEY_NORM, keys)
        return self._rotate(*queries.chunk(2, dim=-1)), self._rotate(*keys.chunk(2, dim=-1)), values

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        length, window, mask = queries.shape[2], self.shape.window, None
        if window and window < length:
            mask = torch.ones(length, length, dtype=torch.bool, device=queries.device).tril().triu(1 - window)
        attended = nn.functional.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=mask is None, scale=self.shape.score_scale, enable_gqa=True
        )
        return attended.transpose(1, 2).flatten(2)

    def activate(self, names: MlpNames, normed: torch.Tensor) -> torch.Tensor:
        gate = self.run(names.gate, normed)
        gate = (
            nn.functional.gelu(gate, approximate="tanh") if self.shape.gelu else nn.functional.silu(gate, inplace=True)
        )
        return gate.mul_(self.run(names.up, normed))

    def mixture(self, normed: torch.Tensor) -> torch.Tensor:
        """What the routed experts add to the stream."""
        experts, tokens = self.shape.experts, normed.flatten(0, 1)
        assert experts
        shares, choices = self.run(parts.ROUTER, tokens).softmax(dim=1).topk(experts.top_k)
        shares = experts.scale * (shares / shares.sum(dim=1, keepdim=True) if experts.normalizes else shares)
        total = torch.zeros_like(tokens)
        for expert, names in enumerate(experts.names):
            rows, places = (choices == expert).nonzero(as_tuple=True)
            total[rows] += self.run(names.down, self.activate(names, tokens[rows])) * shares[rows, places, None]
        return total.view_as(normed)

    def after_attention(self, stream: torch.Tensor) -> torch.Tensor:
        attended = self.attend(*self.heads(self.run(parts.ATTENTION_NORM, stream)))
        return stream + self.run_norm(parts.ATTENTION_OUTPUT_NORM, self.run(parts.OUTPUT, attended))

    def after_mlp(self, stream: torch.Tensor) -> torch.Tensor:
        normed, names = self.run(parts.MLP_NORM, stream), self.shape.mlp
        if self.shape.experts:
            stream = stream + self.mixture(normed)
        if names:
            stream = stream + self.run_norm(parts.MLP_OUTPUT_NORM, self.run(names.down, self.activate(names, normed)))
        return stream

    def _latent_heads(self, normed: torch.Tensor, latent: parts.MLAConfig) -> Heads:
        plain = latent.plain_dim
        queries = (
            self.run(parts.QUERY_UP, self.low_query(normed)) if latent.query_rank else self.run(parts.QUERY, normed)
        )
        queries = _by_head(queries, plain + latent.rope_dim)
        expanded = _by_head(self.run(parts.LATENT_UP, self.latent(normed)), plain + self.shape.head_dim)
        shared = self.run(parts.LATENT_DOWN, normed)[:, None, :, latent.rank :].expand(*queries.shape[:3], -1)
        queries, keys = (
            torch.cat([heads[..., :plain], self._rotate(pairs[..., ::2], pairs[..., 1::2])], dim=-1)
            for heads, pairs in ((queries, queries[..., plain:]), (expanded, shared))
        )
        return queries, keys, expanded[..., plain:]

    def _rotate(self, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
        cos, sin = self._rope_table[: low.shape[2]].chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _by_head(x: torch.Tensor, width: int) -> torch.Tensor:
    return torch.unflatten(x, -1, (-1, width)).transpose(1, 2)
