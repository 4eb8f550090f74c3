"""What every backend's FP4 matmul must do."""

from dataclasses import replace

import pytest
import torch

from specserve.checkpoint.dummy import random_quantized
from specserve.checkpoint.scheme import MXFP4, NVFP4
from specserve_kernels.quantized import Fp4Matrix
from specserve_kernels.reference.backend import ReferenceBackend
from tests.kernels.buffers import assert_same_bits, nan_rows, rows_of

EACH_FP4 = pytest.mark.parametrize("scheme", [NVFP4, MXFP4], ids=["nvfp4", "mxfp4"])


def random_fp4(outputs, inputs, scheme, factor=1.0):
    matrix = random_quantized(scheme, outputs, inputs, torch.default_generator)
    return replace(matrix, global_scale=factor * matrix.global_scale)


def every_code_and_scale(scheme):
    """An output for each scale. Each of its groups has all 16 codes, and the later ones have smaller scales."""
    own = torch.arange(127) if scheme == NVFP4 else torch.arange(60, 200)
    scales = torch.stack([own, own - 20, own - 9, own - 1], dim=1).clamp(min=0).byte()
    codes = torch.rand(len(own), 4 * scheme.group_size // 16, 16).argsort().flatten(1).byte()
    return Fp4Matrix.of(codes[:, 0::2] | codes[:, 1::2] << 4, scales, 0.25)


def check_experts(backend, scheme, rows):
    """Each expert has a global scale of its own, and its gate and up are the even and the odd rows of one matrix."""
    experts, top_k, width, size = 4, 2, 160, 20
    matrices = [random_fp4(2 * size, width, scheme, 0.3 + expert / 5) for expert in range(experts)]
    x, logits = torch.randn(rows, width), torch.randn(rows, experts)

    def run(on, some):
        packed = [on.pack([matrix[0::2], matrix[1::2]], torch.float32, None, True, False) for matrix in matrices]
        inputs = rows_of(on, x[some])
        routes, out = on.routes(inputs.index, experts, top_k), nan_rows(on, inputs.index, top_k * size)
        on.route(rows_of(on, logits[some], inputs.index), routes, True, 1.0)
        on.expert_linear(inputs, on.stack(packed), routes, out)
        return out.live.cpu()

    whole = run(backend, slice(None))
    torch.testing.assert_close(whole, run(ReferenceBackend(), slice(None)), atol=3e-5, rtol=0)
    assert_same_bits(run(backend, slice(-2, None)), whole[-2:])
