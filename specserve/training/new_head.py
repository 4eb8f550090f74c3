"""Sizes a new EAGLE-3 head, and gives it weights that already guess: by least squares, and from the target's head."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from specserve.checkpoint.writing import write_json, write_weights
from specserve.models.checkpoint import Checkpoint
from specserve.models.config import ModelConfig
from specserve.models.loaded import LoadedModel
from specserve.training.replies import Reply, token_masses
from specserve.training.sources import CHAIN_DEPTH, dense_matrix

_MOST_DRAFT_TOKENS, _VOCAB_STEP = 32768, 1024
_MISSED_SHARE = 0.005  # of the target's tokens, that the head's vocabulary may lack
_FITTED_TOKENS_PER_INPUT = 8
_FITTING_BYTES = 16  # for each input of an example, since the fit holds about four copies in FP32
_RIDGE = 0.1
_CONFIDENCE = 0.5  # of its logits beside the target's, since it knows less
_ROPE_THETA = 100_000.0  # slow, so that many dimensions can match tokens at any distance


class HeadShape(NamedTuple):
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_size: int

    @classmethod
    def for_budget(cls, target: ModelConfig, num_tokens: float) -> "HeadShape":
        """With few tokens to train on, more steps of a narrow MLP teach more than fewer steps of a wide one.

        A token reaches the head only through attention's values, so those are wide.
        """
        hidden = target.hidden_size
        head_dim = 128 if hidden >= 2048 else 64 if hidden >= 256 else 16
        heads = math.gcd(hidden, 2 ** min(5, max(0, round(math.log2(hidden / head_dim)))))
        widening = min(4.0, max(1.0, (num_tokens / 100_000) ** 0.25))
        return cls(hidden, heads, min(heads, 8), head_dim, 64 * max(1, round(widening * hidden / 64)))


def aux_layers(target: ModelConfig) -> list[int]:
    """An early layer still knows its token, and the last one's output is the target's own view of the next."""
    count = len(target.layers)
    return sorted({min(2, count // 8), count * 5 // 6, count})


def head_settings(target: Checkpoint, shape: HeadShape, draft_vocab_size: int) -> dict[str, Any]:
    """Its config.json, in the layout of the package speculators."""
    config = target.model_config
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": CHAIN_DEPTH}],
            "verifier": {
                "name_or_path": target.portable_name,
                "architectures": target.config.get("architectures") or [],
            },
        },
        "dtype": "bfloat16",
        "draft_vocab_size": draft_vocab_size,
        "eagle_aux_hidden_state_layer_ids": aux_layers(config),
        "fc_norm": True,
        "norm_before_residual": True,
        "shares_embedding": True,
        "transformer_layer_config": {
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": shape.hidden_size,
            "intermediate_size": shape.mlp_size,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.kv_heads,
            "head_dim": shape.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": config.norm_eps,
            "vocab_size": config.vocab_size,
            "max_position_embeddings": config.rope.max_positions,
            "rope_parameters": {"rope_type": "default", "rope_theta": _ROPE_THETA},
        },
    }


def write_new_head(
    folder: Path, target: Checkpoint, ends: LoadedModel, shape: HeadShape, replies: Sequence[Reply], memory: int
) -> torch.Tensor:
    """Returns the matrix that takes the target's final state, after an RMS norm without weights, to the head's.

    Its examples take at most half of `memory` bytes.
    """
    config, device = target.model_config, ends.backend.device
    masses = token_masses(replies, config.vocab_size).to(device)
    tokens = _draft_vocabulary(masses, target.num_tokens)
    states, next_tokens, next_states = _examples(replies, shape.hidden_size, config.norm_eps, device, memory // 2)

    state_gains = states.square().mean(dim=0).clamp(min=1e-6).rsqrt()
    final_weight = ends.decoder.final_norm.weight
    to_target = _output_basis(next_states * final_weight)
    to_head: torch.Tensor = final_weight[:, None] * torch.linalg.inv(to_target)
    # Logits may all move by the same amount. Without their common part they lose less to quantization.
    output_rows = dense_matrix(ends.decoder.head.weight)[tokens].float()
    output_rows = output_rows - (masses[tokens] / masses[tokens].sum()) @ output_rows

    embedded = _unit_rms(dense_matrix(ends.decoder.embedding)[next_tokens].float(), config.norm_eps)
    whitening = _power(embedded.T @ embedded / len(embedded), -0.5, floor=0.1)
    whitening /= (embedded @ whitening).square().mean().sqrt()
    inputs = torch.cat([states * state_gains, embedded @ whitening], dim=1)
    from_states, from_token = _ridge(inputs, next_states @ to_head).split([states.shape[1], shape.hidden_size], dim=1)
    scale = (states * state_gains @ from_states.T).square().mean().clamp(min=1e-12).rsqrt()

    weights = {"fc": scale * from_states, "lm_head": _CONFIDENCE * output_rows @ to_target}
    weights["norm"] = torch.ones(shape.hidden_size)
    weights |= {f"fc_norm.{number}": gains for number, gains in enumerate(state_gains.split(shape.hidden_size))}
    weights |= {f"layers.0.{name}": one for name, one in _layer(shape, scale * from_token, whitening).items()}
    tensors = {f"{name}.weight": weight.clone() for name, weight in weights.items()}
    if len(tokens) < config.vocab_size:
        tensors["d2t"] = tokens.cpu() - torch.arange(len(tokens))
        tensors["t2d"] = torch.isin(torch.arange(config.vocab_size), tokens.cpu())
    write_weights(folder, tensors.items())
    write_json(folder / "config.json", head_settings(target, shape, len(tokens)))
    return to_head


def _draft_vocabulary(masses: torch.Tensor, num_tokens: int) -> torch.Tensor:
    """The tokens that the target writes most, in their own order."""
    # Among those that it has not written, a BPE tokenizer gives the commoner ones the lower ids.
    expected = masses[:num_tokens] + 0.01 * masses.sum() / (torch.arange(num_tokens, device=masses.device) + 1000) / 5
    ranked = expected.sort(descending=True, stable=True)
    needed = int((ranked.values.cumsum(0) < (1 - _MISSED_SHARE) * expected.sum()).sum()) + 1
    size = min(-(-needed // _VOCAB_STEP) * _VOCAB_STEP, _MOST_DRAFT_TOKENS, num_tokens)
    tokens: torch.Tensor = ranked.indices[:size].sort().values
    return tokens


def _examples(
    replies: Sequence[Reply], hidden_size: int, eps: float, device: torch.device, memory: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Auxiliary hidden states, the token after each, and the final state of that token."""
    width = replies[0].hidden.shape[1] + hidden_size
    affordable = max(1, memory // (_FITTING_BYTES * width))
    wanted = min(affordable, _FITTED_TOKENS_PER_INPUT * width)
    every = max(1, sum(reply.num_generated for reply in replies) // wanted)
    states, tokens, next_states = [], [], []
    for reply in replies[:: max(1, every // 4)]:
        rows = torch.arange(reply.prompt_length, len(reply.hidden), min(every, 4))
        states.append(reply.hidden[rows - 1])
        tokens.append(reply.tokens[rows])
        next_states.append(reply.hidden[rows, -hidden_size:])

    def joined(parts: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(parts)[:affordable].to(device)

    each = _unit_rms(joined(states).float().unflatten(1, (-1, hidden_size)), eps)
    return each.flatten(1), joined(tokens), _unit_rms(joined(next_states).float(), eps)


def _output_basis(final_states: torch.Tensor) -> torch.Tensor:
    """From the head's output to what the target's head reads.

    A few directions hold most of the latter. Whitening it halfway lets the head learn those first, and the others too.
    """
    basis = _power(final_states.T @ final_states / len(final_states), 0.25, floor=0.01)
    scaled: torch.Tensor = basis * (final_states @ torch.linalg.inv(basis)).square().mean().sqrt()
    return scaled


def _layer(shape: HeadShape, from_token: torch.Tensor, whitening: torch.Tensor) -> dict[str, torch.Tensor]:
    """Queries equal keys, so each token attends to itself. Its value then adds `from_token` of its embedding."""
    hidden, group, kv_width = shape.hidden_size, shape.heads // shape.kv_heads, shape.kv_heads * shape.head_dim

    def random(outputs: int, inputs: int, scale: float = 1.0) -> torch.Tensor:
        return torch.randn(outputs, inputs, device=whitening.device) * (scale / math.sqrt(inputs))

    def for_each_query(matrix: torch.Tensor) -> torch.Tensor:
        return matrix.view(shape.kv_heads, shape.head_dim, -1).repeat_interleave(group, dim=0).flatten(0, 1)

    def on_embedding(matrix: torch.Tensor) -> torch.Tensor:
        return torch.cat([matrix[:, :hidden] @ whitening, matrix[:, hidden:]], dim=1)

    left, sizes, right = torch.linalg.svd(from_token)
    used = torch.randperm(kv_width)[:hidden]  # so that every head gets some of the large directions
    keys, values, outputs = (
        random(kv_width, 2 * hidden),
        random(kv_width, 2 * hidden, 0.2),
        random(kv_width, hidden, 0.1),
    )
    values[used, :hidden] += right[: len(used)]
    outputs[used] += (left * (sizes + 0.3)).T[: len(used)]
    norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
    return {
        "self_attn.q_proj": on_embedding(for_each_query(keys)),
        "self_attn.k_proj": on_embedding(keys),
        "self_attn.v_proj": on_embedding(values),
        "self_attn.o_proj": for_each_query(outputs).T.contiguous() / group,
        "mlp.gate_proj": random(shape.mlp_size, hidden),
        "mlp.up_proj": random(shape.mlp_size, hidden),
        "mlp.down_proj": random(hidden, shape.mlp_size, 0.1),
    } | {name: torch.ones(hidden) for name in norms}


def _unit_rms(x: torch.Tensor, eps: float) -> torch.Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=eps)


def _power(covariance: torch.Tensor, exponent: float, floor: float) -> torch.Tensor:
    """`floor` is added to the eigenvalues, as a share of a usual one. Few examples leave many of them at 0."""
    values, vectors = torch.linalg.eigh(covariance.double())
    usual = torch.maximum(values.median(), 0.01 * values.mean())
    result: torch.Tensor = (vectors * (values.clamp(min=0) + floor * usual) ** exponent) @ vectors.T
    return result.float()


def _ridge(inputs: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
    """[outputs, inputs]. With fewer examples than it would like, it trusts them less."""
    count, width = inputs.shape
    damping = _RIDGE * max(1.0, _FITTED_TOKENS_PER_INPUT * width / count / 2)
    covariance = inputs.T @ inputs / count + damping * torch.eye(width, device=inputs.device)
    solution: torch.Tensor = torch.linalg.solve(covariance, inputs.T @ outputs / count)
    return solution.T
