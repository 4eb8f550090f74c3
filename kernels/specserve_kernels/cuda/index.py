"""Lists on the GPU, and how large a launch over one has to be."""

from collections.abc import Sequence

import numpy as np
import torch

from specserve_kernels.buffers import Index
from specserve_kernels.cuda.device import CudaDevice

MAX_NUM_TOKENS = 1 << 16
_SMALLEST_BUCKET = 16


def bucket(count: int) -> int:
    return max(_SMALLEST_BUCKET, 1 << (count - 1).bit_length())


class DeviceIndex(Index):
    """Kernels read its true count from memory. The host knows only an upper bound."""

    def __init__(self, data: torch.Tensor, gpu: CudaDevice) -> None:
        self.data, self.values, self._gpu, self._upper_bound = data, data[1:], gpu, 0

    def set(self, values: Sequence[int]) -> None:
        self._gpu.upload(np.array([len(values), *values], np.int32), self.data)
        self._upper_bound = len(values)

    def expect(self, upper_bound: int) -> None:
        self._upper_bound = upper_bound

    def __len__(self) -> int:
        return self._upper_bound
