"""The structs of csrc/api.h, field by field."""

from ctypes import Structure, c_float, c_int32, c_int64, c_void_p
from typing import Any

import torch

ELEMENT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float8_e4m3fn: 5, torch.float8_e5m2: 6}
INTEGER_TYPES = {8: 3, 4: 4}  # by bits
NVFP4, MXFP4 = 7, 8
STORE, ADD, GATE = range(3)
FUNCTIONS = ("identity", "sigmoid", "silu", "gelu", "tanh")
NO_FAULT, RANK_ENDED, RANK_STALLED = range(3)


def _struct(name: str, **fields: Any) -> type[Structure]:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


def _pointers(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), c_void_p)


def _integers(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), c_int32)


Index = _struct("Index", values=c_void_p, count=c_void_p)
Activations = _struct("Activations", data=c_void_p, count=c_void_p, width=c_int32)
Weight = _struct(
    "Weight",
    data=c_void_p,
    bias=c_void_p,
    type=c_int32,
    panels=c_int32,
    inputs=c_int32,
    gated=c_int32,
    group=c_int32,
    round_activations=c_int32,
    order=c_void_p,
)
Norm = _struct("Norm", weight=c_void_p, eps=c_float)
AttentionMetadata = _struct(
    "AttentionMetadata",
    **_pointers("header spans positions places slots branch_depths ancestors block_table"),
    **_integers("max_depth max_blocks"),
)
KvCache = _struct(
    "KvCache",
    data=c_void_p,
    type=c_int32,
    block_size=c_int32,
    heads=c_int32,
    head_dim=c_int32,
    window=c_int32,
    scales=c_void_p,
    **_integers("rope_dim row_heads block_stride"),
)
Routes = _struct("Routes", choices=c_void_p, shares=c_void_p, experts=c_int32, top_k=c_int32)

PackOp = _struct("PackOp", weight=Weight, sources=c_void_p, scales=c_void_p, zeros=c_void_p)
EmbedOp = _struct(
    "EmbedOp", table=Weight, tokens=Index, out=Activations, first_token=c_int32, end_token=c_int32, scale=c_float
)
SelectOp = _struct("SelectOp", x=Activations, rows=Index, out=Activations)
PlaceOp = _struct(
    "PlaceOp",
    x=Activations,
    norm=Norm,
    stretch=c_int32,
    rows=c_void_p,
    columns=c_void_p,
    first_column=c_int32,
    out=Activations,
    accumulates=c_int32,
)
CopySlotsOp = _struct("CopySlotsOp", cache=KvCache, sources=Index, targets=Index)
LinearOp = _struct(
    "LinearOp",
    x=Activations,
    norm=Norm,
    weight=Weight,
    out=Activations,
    first_column=c_int32,
    columns=c_int32,
    finish=c_int32,
    gelu=c_int32,
)
ActivateOp = _struct(
    "ActivateOp",
    **dict.fromkeys(("x", "factors", "out"), Activations),
    **_integers("first_factor pairs function"),
    **dict.fromkeys(("scale", "input_scale", "limit", "factor_offset"), c_float),
)
RouteOp = _struct(
    "RouteOp",
    logits=Activations,
    routes=Routes,
    normalizes=c_int32,
    scale=c_float,
    **_integers("is_sigmoid groups top_groups summed_per_group"),
    **_pointers("rank_bias expert_scales"),
)
ExpertLinearOp = _struct("ExpertLinearOp", x=Activations, norm=Norm, weights=c_void_p, routes=Routes, out=Activations)
MixOp = _struct("MixOp", x=Activations, routes=Routes, out=Activations, accumulates=c_int32)
ScatterPairsOp = _struct(
    "ScatterPairsOp", x=Activations, routes=Routes, columns=c_void_p, out=Activations, filler=c_float
)
RopeOp = _struct(
    "RopeOp",
    qkv=Activations,
    metadata=AttentionMetadata,
    cache=KvCache,
    table=c_void_p,
    **_integers("angles distance"),
    query_scales=c_void_p,
    scale_period=c_int32,
    query_norm=Norm,
    key_norm=Norm,
    value_norm=Norm,
)
AttentionOp = _struct(
    "AttentionOp",
    qkv=Activations,
    metadata=AttentionMetadata,
    cache=KvCache,
    out=Activations,
    sees_later_rows=c_int32,
    scale=c_float,
    sinks=c_void_p,
)
WeighKeysOp = _struct(
    "WeighKeysOp",
    qkv=Activations,
    metadata=AttentionMetadata,
    cache=KvCache,
    totals=c_void_p,
    capacity=c_int32,
    scale=c_float,
)
RankGroup = _struct(
    "RankGroup",
    **_pointers("memory sockets"),
    **_integers("rank size slot_words timeout_milliseconds fault faulty_rank"),
)
CollectiveOp = _struct("CollectiveOp", group=c_void_p, x=Activations, out=Activations, **_integers("pairs accumulates"))

PersistentBatch = _struct(
    "PersistentBatch",
    **_pointers("requests tokens block_tables step calibration entries offers trees nodes"),
    **_pointers("first_masks masks results sampled moves"),
    **_integers("num_requests max_length max_num_tokens vocab block_size max_blocks num_groups max_depth"),
    **_integers("max_nodes mask_words"),
)
Batch = _struct(
    "Batch",
    **_pointers("header spans tokens positions branch_depths ancestors places slots"),
    **_pointers("outputs output_records choices scores input_slots output_slots"),
    **_integers("max_num_tokens lag mask_token stays_at_root"),
)
BatchOp = _struct("BatchOp", state=PersistentBatch, batch=Batch)
LookupOp = _struct(
    "LookupOp", state=PersistentBatch, confidences=c_void_p, **_integers("num_confidences drafter shortest longest")
)
DrafterPassOp = _struct("DrafterPassOp", state=PersistentBatch, batch=Batch, kind=c_int32, block_size=c_int32)
GuessesOp = _struct("GuessesOp", state=PersistentBatch, batch=Batch, drafter=c_int32, is_block=c_int32)
NextOutputsOp = _struct("NextOutputsOp", batch=Batch, outputs=c_void_p, capacity=c_int32)
LogitsOp = _struct(
    "LogitsOp",
    state=PersistentBatch,
    batch=Batch,
    logits=Activations,
    outputs=c_void_p,
    **_integers("is_draft uses_masks"),
)
StateCache = _struct(
    "StateCache",
    **_pointers("data state_slots"),
    head_words=c_int64,
    **_integers("layers ring_size key_heads value_heads key_dim value_dim conv_width"),
)
GatedDeltaOp = _struct(
    "GatedDeltaOp",
    state=PersistentBatch,
    batch=Batch,
    cache=StateCache,
    inputs=Activations,
    out=Activations,
    **_pointers("conv decay_rates step_biases"),
    norm=Norm,
    layer=c_int32,
)
MoveAcceptedOp = _struct("MoveAcceptedOp", state=PersistentBatch, batch=Batch, cache=StateCache)
AssignLoraOp = _struct("AssignLoraOp", batch=Batch, **_pointers("request_slots token_slots output_slots"))
AddLoraOp = _struct(
    "AddLoraOp",
    x=Activations,
    out=Activations,
    norm=Norm,
    **_pointers("slots down up ranks starts"),
    **_integers("type parts max_rank"),
)
Call = _struct("Call", op=c_void_p, arguments=c_void_p)
