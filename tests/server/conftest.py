import pytest

from tests.support.servers import running_server


@pytest.fixture(scope="package")
def server(smol_360m, smol_135m):
    flags = ["--spec-model", smol_135m, "--spec-tokens", 4, "--max-num-seqs", 4, "--max-num-batched-tokens", 32]
    with running_server(smol_360m, *flags, "--max-model-len", 4096) as started:
        yield started
