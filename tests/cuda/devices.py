from dataclasses import replace

from specserve_kernels.cuda.backend import CudaBackend
from specserve_kernels.cuda.device import Card
from tests import ON_GPU


def gpu_backend(architecture=90, use_graphs=True):
    """On the real card under `make gpu`, by the code paths of `architecture` if that is older. Else interpreted."""
    if ON_GPU:
        card = Card.current()
        return CudaBackend(replace(card, architecture=min(architecture, card.architecture)), use_graphs)
    from tests.cuda.interpreter import InterpretedCard

    return CudaBackend(InterpretedCard.of(architecture), use_graphs)
