import pytest

from tests.support.engines import Rig
from tests.support.servers import drafted_at_4_bits, running_server
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def server(smol_135m):
    flags = [*drafted_at_4_bits(smol_135m), "--max-num-seqs", 4, "--max-num-batched-tokens", 32]
    with running_server(smol_135m, *flags, "--max-model-len", 4096) as started:
        yield started


@pytest.fixture(scope="session")
def smol(smol_135m):
    return Rig(smol_135m, max_model_len=2048)


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("endless"), max_position_embeddings=2**17)
