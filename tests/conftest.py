import gc
import logging
import os
from types import SimpleNamespace

import pytest

from specserve.checkpoint.folder import locate
from specserve.process import host
from specserve.process.garbage import long_lived_objects
from specserve.process.logs import LOGGERS
from specserve.startup import devices
from tests.support.fork_server import fork_children
from tests.support.heads import save_dflash, save_eagle3, save_narrow_eagle3
from tests.support.tiny_models import save_tiny_model

# datasets reports each use of a file format to a server.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"


# They take longest, so they start first and no worker is left alone with one at the end.
FIRST = ["deploy-test_on_ray", "kernels", "quant", "cuda-test_compilation", "real-server"]
# `make quick` leaves out whatever takes more than a few seconds: other compilers, Ray, and real models.
SLOW_FIXTURES = {"smol_135m", "smol_360m"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with long_lived_objects():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a fixture, or a build of the kernels, have one worker."""

    def group(item):
        folder = item.path.parent.name
        if "server" in item.fixturenames:
            return "real-server"
        return folder if folder in ("kernels", "quant") else f"{folder}-{item.path.stem}"

    items.sort(key=lambda item: FIRST.index(group(item)) if group(item) in FIRST else len(FIRST))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
        if SLOW_FIXTURES & {*item.fixturenames} or "-emulated" in item.name:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module", autouse=True)
def _spare_the_collector():
    """The libraries hold a million objects, which every full collection would otherwise scan."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _one_thread_by_default():
    """The other worker has the other core, so a second thread would only spin. Tests of threads ask for them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "host", SimpleNamespace(**vars(host) | {"usable_cores": lambda: 1}))
        yield


@pytest.fixture(scope="session", autouse=True)
def _forked_children():
    with pytest.MonkeyPatch.context() as patch:
        fork_children(patch.setattr)
        yield


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPECSERVE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return str(save_tiny_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def tiny_heads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    return [save_eagle3(folder / "eagle3", taps=[0, 1]), save_dflash(folder / "dflash", 2, taps=[1])]


@pytest.fixture(scope="session")
def narrow_head(tmp_path_factory):
    return save_narrow_eagle3(tmp_path_factory.mktemp("narrow"), taps=[1])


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
    for logger in map(logging.getLogger, LOGGERS):
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)
