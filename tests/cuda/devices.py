from dataclasses import replace

from specserve_kernels.cuda.backend import CudaBackend
from specserve_kernels.cuda.device import CudaDevice
from tests import ON_GPU


def gpu_backend(architecture=90, use_graphs=True):
    """On the real GPU under `make gpu`, by the code paths of `architecture` if that is older. Else interpreted."""
    if ON_GPU:
        gpu = CudaDevice.current()
        return CudaBackend(replace(gpu, architecture=min(architecture, gpu.architecture)), use_graphs)
    from tests.cuda.interpreter import InterpretedDevice

    return CudaBackend(InterpretedDevice.of(architecture), use_graphs)
