import logging

import pytest

from specserve_quant.folder import locate
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return str(save_tiny_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def smol_135m():
    return str(locate("HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.fixture(scope="session")
def smol_360m():
    return str(locate("HuggingFaceTB/SmolLM2-360M-Instruct"))


@pytest.fixture(autouse=True)
def logging_as_a_library():
    """A command that runs in this process sends the log to its own stderr, which is closed afterwards."""
    yield
    logger = logging.getLogger("specserve")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)
