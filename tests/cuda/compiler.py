"""Compiles what a model of real widths would launch, without a GPU: `python -m tests.cuda.compiler ARCHITECTURE`.

It prints a line of JSON for each kernel. With `all` after the architecture, it covers every bucket of rows.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from itertools import product

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget

from specserve_kernels.batch import Batch
from specserve_kernels.cuda.backend import CudaBackend
from specserve_kernels.cuda.compile_worker import compile_for
from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.cuda.matmul import Matmul
from specserve_kernels.cuda.tiles import candidate_tiles
from specserve_kernels.ops import Activation, CacheSpec, Norm, Rope, Routing
from specserve_kernels.persistent_batch import Capacity, PersistentBatch
from specserve_kernels.quantized import FLOAT8, Fp4Matrix, QuantizedMatrix
from specserve_kernels.step_ops import DrafterPass, Lookup
from tests.cuda.recurrent_layers import PUBLISHED, Layers

CARDS = {
    80: ("A100", 108, 163 << 10),
    86: ("A10G", 80, 99 << 10),
    89: ("L40S", 142, 99 << 10),
    90: ("H100", 132, 227 << 10),
    100: ("B200", 148, 227 << 10),
    120: ("RTX 5090", 170, 99 << 10),
}
HIDDEN, MLP, VOCAB = 4096, 14336, 128256
META = torch.device("meta")


@dataclass
class CompilingDevice(CudaDevice):
    seen: set = field(default_factory=set)

    def _start(self, launch):
        kernel, grid, arguments, constants = launch
        compiled = kernel.warmup(*arguments, grid=grid, **constants)
        if compiled.hash in self.seen:
            return
        self.seen.add(compiled.hash)
        with tempfile.NamedTemporaryFile() as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        shown = (
            "FORMAT",
            "N",
            "K",
            "BLOCK_M",
            "BLOCK_N",
            "BLOCK_K",
            "QUERIES",
            "DIM",
            "MANTISSA",
            "num_warps",
            "num_stages",
        )
        report = {
            "kernel": kernel.__name__,
            "settings": {name: constants[name] for name in shown if name in constants},
            "spare_shared_memory": self.shared_memory - compiled.metadata.shared,
            "registers": int(re.search(r"REG:(\d+)", usage)[1]),
            "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
            # How many neighbouring inputs a thread hands to one instruction. It shapes the sum.
            "operand_width": max(map(int, re.findall(r"kWidth = (\d+)", compiled.asm["ttgir"])), default=None),
            "tensor_cores": sorted(
                set(re.findall(r"\b(wgmma|mma|tcgen05)\.(?:mma_async|sync|mma)", compiled.asm["ptx"]))
            ),
        }
        print(json.dumps(report), flush=True)

    def upload(self, words, into=None):
        return self.zeros(len(words)) if into is None else into


def matrix(kind, outputs, inputs):
    if kind == "plain":
        return torch.empty(outputs, inputs, device=META)
    if kind in ("nvfp4", "mxfp4"):
        widths = inputs // 2, inputs // (16 if kind == "nvfp4" else 32)
        return Fp4Matrix.of(*(torch.empty(outputs, width, dtype=torch.uint8, device=META) for width in widths))
    group = 128 if kind == "int4" else inputs
    codes = torch.empty(outputs, inputs, dtype=FLOAT8 if kind == "fp8" else torch.uint8, device=META)
    zeros = torch.full((outputs, inputs // group), 128 * (kind == "int8"), dtype=torch.uint8)
    return QuantizedMatrix(codes, zeros.float(), zeros, 4 if kind == "int4" else 8, group)


def make_batch(backend, lag=0):
    capacity = Capacity(257, 4096, 32, VOCAB, 16, 258, num_groups=2, max_depth=32, num_drafters=2)
    batch = Batch(PersistentBatch(backend, capacity), 32, lag)
    batch.expect(32, 32)
    return batch


def compile_matmuls(backend, counts, sizes):
    index, norm = backend.index(max(counts)), Norm(torch.empty(HIDDEN, device=META), 1e-5)
    # The two kinds of FP4 share their code, so the smallest batches take one and all others the other.
    for kind in ("plain", "int4", "int8", "fp8", *["mxfp4"] * (min(counts) == 16), *["nvfp4"] * (max(counts) > 16)):
        for outputs, inputs, gated in sizes:
            weight = backend.pack([matrix(kind, outputs, inputs)] * (1 + gated), torch.bfloat16, gated=gated)
            is_residual = outputs == HIDDEN
            kinds = [torch.float32, torch.bfloat16][:: -1 if is_residual else 1]
            x, out = backend.activations(index, inputs, kinds[0]), backend.activations(index, outputs, kinds[1])
            for count in counts:
                index.set(range(count))
                backend.linear(x, weight, out, None if is_residual else norm, is_residual)


def compile_tiles_with_tma(backend):
    """One for decoding and one for prefill."""
    index, (piece,) = backend.index(2048), backend.pack([matrix("plain", HIDDEN, MLP)], torch.bfloat16).pieces
    x, out = backend.activations(index, MLP, torch.bfloat16), backend.activations(index, HIDDEN)
    matmul = Matmul(piece, MLP, torch.bfloat16, HIDDEN, torch.float32, "add", 0, False)
    for count in (16, 2048):
        tiles = [tile for tile in candidate_tiles(backend.gpu, piece, torch.bfloat16, MLP, count) if tile.uses_tma]
        for tile in tiles[:1]:
            matmul.launch(backend.gpu, tile, index.data, count, x.data, None, out.data)


def compile_the_rest(backend, cache_types):
    batch = make_batch(backend)
    qkv, attended = (backend.activations(batch.tokens, heads * 128, torch.bfloat16) for heads in (48, 32))
    for dtype in cache_types:
        cache = backend.kv_cache(CacheSpec(8, 128, dtype), 2, 16)
        backend.rope_and_cache(qkv, Rope(torch.empty(32, 128, device=META)), batch.groups[0], cache)
        backend.attention(qkv, batch.groups[0], cache, attended)
        backend.copy_slots(cache, batch.tokens, batch.tokens)
    backend.attention(
        qkv, batch.groups[0], backend.kv_cache(CacheSpec(8, 128, cache_types[0], is_causal=False), 2, 16), attended
    )
    stream, logits = backend.activations(batch.tokens, HIDDEN), backend.activations(batch.outputs, VOCAB)
    backend.embed(backend.pack([matrix("int8", VOCAB, HIDDEN)], torch.bfloat16), batch.tokens, stream)
    backend.select(stream, batch.outputs, backend.activations(batch.outputs, HIDDEN))
    backend.place(stream, qkv, 128, batch.tokens, Norm(torch.empty(HIDDEN, device=META), 1e-5))
    backend.place(backend.activations(batch.outputs, 32000), logits, backend.gpu.zeros(32000))
    backend.step_ops.sample(logits, batch, is_draft=True)
    backend.step_ops.score(logits, batch)


def compile_attention_without_trees(backend):
    """Triton 3.6 has failed on this one alone."""
    batch, spec = (
        Batch(PersistentBatch(backend, Capacity(9, 4096, 16, VOCAB, 16, 258)), 16),
        CacheSpec(2, 128, torch.bfloat16),
    )
    batch.expect(16, 16)
    qkv, out = backend.activations(batch.tokens, 12 * 128, torch.bfloat16), backend.activations(batch.tokens, 8 * 128)
    backend.attention(qkv, batch.groups[0], backend.kv_cache(spec, 2, 16), out)


def compile_step_ops(backend):
    ops, batch = backend.step_ops, make_batch(backend, lag=1)
    ops.start_trees(batch.state)
    ops.propose_lookup(batch.state, Lookup(0, 2, 32, torch.empty(33, device=META)))
    for kind in DrafterPass:
        ops.start_drafter_pass(batch, kind, 16)
    for is_block in (False, True):
        ops.add_guesses(batch, 1, is_block)
    for op in (ops.choose_for_drafter, ops.choose_for_target, ops.lay_out, ops.accept):
        op(batch)
    ops.next_outputs(batch, backend.index(512))


def compile_other_families(backend, extent):
    """Qwen3-30B-A3B's experts, DeepSeek-V2-Lite's latent cache and Gemma 3's heads."""
    index = backend.index(2048)
    routes, stream = backend.routes(index, 128, 8), backend.activations(index, 2048)
    activated, results = (backend.activations(index, 8 * width, torch.bfloat16) for width in (768, 2048))
    for kind, count in product(("plain", "int4"), (16, 512, 2048)) if extent == "all" else [("int4", 16)]:
        index.set(range(count))
        weight = backend.pack([matrix(kind, 768, 2048)] * 2, torch.bfloat16, gated=True)
        backend.expert_linear(stream, backend.stack([weight] * 128), routes, activated)
    backend.route(backend.activations(index, 128), routes, True, 1.0)
    backend.activate(results, Activation("silu", 0.6, 1.7, 7.0, 1.0), activated, results, 768, pairs=8)
    per_expert = torch.empty(128, device=META)
    backend.route(backend.activations(index, 128), routes, True, 2.5, Routing(True, 8, 4, 2, per_expert, per_expert))
    backend.mix(results, routes, stream, accumulate=True)
    clusters, scores = backend.routes(index, 2048, 32), backend.activations(index, 32 * 128)  # Gemma 4's assistant
    backend.route(backend.activations(index, 2048), clusters, True, 1.0)
    backend.scatter_pairs(
        scores, clusters, backend.gpu.zeros(2048, 128), backend.activations(index, 2048 * 128), -torch.inf
    )

    batch = make_batch(backend)
    compile_newer_attention(backend, batch)
    for spec in (CacheSpec(4, 256, torch.bfloat16, 1024), CacheSpec(1, 512, torch.bfloat16, rope_dim=64)):
        cache = backend.kv_cache(spec, 2, 16)
        qkv = backend.activations(batch.tokens, 16 * spec.query_dim + spec.width, torch.bfloat16)
        backend.attention(
            qkv, batch.groups[0], cache, backend.activations(batch.tokens, 16 * spec.head_dim, torch.bfloat16)
        )
    backend.rope_and_cache(
        qkv,
        Rope(torch.empty(32, 64, device=META), value_norm=Norm(torch.empty(512, device=META), 1e-6)),
        batch.groups[0],
        cache,
    )
    backend.weigh_keys(qkv, batch.groups[0], cache, backend.gpu.zeros(1, 32, dtype=torch.int64))


def compile_newer_attention(backend, batch):
    """Gemma 4's wide heads with their partial rope, and gpt-oss's sinks."""
    norm, scales = Norm(torch.empty(512, device=META), 1e-6), torch.empty(64, device=META)
    for spec, heads, sinks in (
        (CacheSpec(2, 512, FLOAT8, is_borrowed=True), 16, None),
        (CacheSpec(8, 64, torch.bfloat16, 128), 64, scales),
        (CacheSpec(2, 512, torch.bfloat16), 16, None),
    ):
        cache = backend.kv_cache(spec, 2, 16)
        qkv = backend.activations(batch.tokens, heads * spec.head_dim + spec.width, torch.bfloat16)
        out = backend.activations(batch.tokens, heads * spec.head_dim, torch.bfloat16)
        backend.attention(qkv, batch.groups[0], cache, out, sinks)
    rope = Rope(torch.empty(32, 128, device=META), norm, norm, norm, 256, scales)
    backend.rope_and_cache(qkv, rope, batch.groups[0], cache)
    qkv = backend.activations(batch.tokens, 18 * 512, torch.bfloat16)
    backend.rope_and_cache(qkv, rope, batch.groups[0], backend.kv_cache(CacheSpec(1, 512, FLOAT8), 2, 16))


def compile_lora(backend):
    batch = make_batch(backend)
    tokens, outputs = (backend.routes(index, 9, 1) for index in (batch.tokens, batch.outputs))
    backend.lora_ops.assign(batch, tokens, outputs)
    weight = backend.lora_ops.weight(HIDDEN, (HIDDEN, 1024, 1024), 8, 64, torch.bfloat16)
    x, out = (backend.activations(batch.tokens, width, torch.bfloat16) for width in (HIDDEN, HIDDEN + 2048))
    backend.lora_ops.add(x, weight, tokens, out)


def main(architecture, extent="some"):
    target = GPUTarget("cuda", int(architecture), 32)
    compile_for(target)
    name, processors, shared_memory = CARDS[target.arch]
    backend = CudaBackend(CompilingDevice(name, target.arch, processors, shared_memory, META))
    sizes = [(MLP, HIDDEN, True), (HIDDEN, MLP, False), (6144, HIDDEN, False), (HIDDEN, HIDDEN, False)]
    compile_the_rest(backend, [torch.bfloat16, FLOAT8])
    compile_attention_without_trees(backend)
    compile_step_ops(backend)
    compile_lora(backend)
    compile_tiles_with_tma(backend)
    compile_other_families(backend, extent)
    Layers(backend, PUBLISHED, torch.bfloat16, max_depth=32).step()
    if extent == "all":
        compile_matmuls(backend, [16 << power for power in range(8)], sizes)
    else:
        compile_matmuls(backend, [2048], sizes[:1])
        compile_matmuls(backend, [16], sizes[1:2])


if __name__ == "__main__":
    main(*sys.argv[1:])
