"""The structs of csrc/api.h, field by field."""

from ctypes import Structure, c_float, c_int32, c_uint64, c_void_p
from typing import Any

import torch

ELEMENT_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float8_e4m3fn: 5, torch.float8_e5m2: 6}
INTEGER_TYPES = {8: 3, 4: 4}  # by bits
STORE, ADD, GATE = range(3)


def _struct(name: str, **fields: Any) -> type[Structure]:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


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
Batch = _struct(
    "Batch",
    num_sequences=c_void_p,
    row_starts=c_void_p,
    positions=c_void_p,
    slots=c_void_p,
    block_table=c_void_p,
    table_width=c_int32,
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
    rope_dim=c_int32,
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
RouteOp = _struct("RouteOp", logits=Activations, routes=Routes, normalizes=c_int32, scale=c_float)
ExpertLinearOp = _struct("ExpertLinearOp", x=Activations, norm=Norm, weights=c_void_p, routes=Routes, out=Activations)
MixOp = _struct("MixOp", x=Activations, routes=Routes, out=Activations, accumulates=c_int32)
RopeOp = _struct(
    "RopeOp",
    qkv=Activations,
    batch=Batch,
    cache=KvCache,
    table=c_void_p,
    query_norm=Norm,
    key_norm=Norm,
    value_norm=Norm,
)
AttentionOp = _struct(
    "AttentionOp", qkv=Activations, batch=Batch, cache=KvCache, out=Activations, sees_later_rows=c_int32, scale=c_float
)
WeighKeysOp = _struct(
    "WeighKeysOp", qkv=Activations, batch=Batch, cache=KvCache, totals=c_void_p, capacity=c_int32, scale=c_float
)

SamplingRule = _struct(
    "SamplingRule",
    key=c_uint64,
    bias_tokens=c_void_p,
    bias_values=c_void_p,
    early_banned=c_void_p,
    num_biases=c_int32,
    num_early_banned=c_int32,
    banned_until=c_int32,
    prompt_length=c_int32,
    top_k=c_int32,
    temperature=c_float,
    top_p=c_float,
    min_p=c_float,
    repetition_penalty=c_float,
    frequency_penalty=c_float,
    presence_penalty=c_float,
)
Draw = _struct(
    "Draw",
    logits=c_void_p,
    rule=c_void_p,
    history=c_void_p,
    allowed=c_void_p,
    position=c_int32,
    token=c_int32,
    confidence=c_float,
    rank=c_int32,
)
SampleOp = _struct("SampleOp", draws=c_void_p, count=c_int32, vocab=c_int32)
Score = _struct(
    "Score",
    logits=c_void_p,
    top_tokens=c_void_p,
    top_logprobs=c_void_p,
    num_top=c_int32,
    token=c_int32,
    rank=c_int32,
    logprob=c_float,
)
ScoreOp = _struct("ScoreOp", scores=c_void_p, count=c_int32, vocab=c_int32, width=c_int32)
Call = _struct("Call", op=c_void_p, arguments=c_void_p)
