"""What a start does about a CPU library that is wrong."""

from functools import cache

import pytest

from specserve import ConfigError
from specserve.config.engine import EngineConfig
from specserve.kernel_checks import suites
from specserve.startup import cpu_self_test
from specserve.startup.devices import make_backend
from specserve.startup.model_plan import ModelPlan
from specserve_eval.fingerprint import identify
from specserve_kernels.cpu.library import supported_instruction_sets
from tests.support.engines import Rig
from tests.support.faults import plant, slightly_large

FASTEST, *SLOWER = supported_instruction_sets()
needs_two_sets = pytest.mark.skipif(not SLOWER, reason="this processor runs only one instruction set")


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """Forgets what this process has found. The other tests keep it, and their cache folder."""
    monkeypatch.setenv("SPECSERVE_CACHE", str(tmp_path))
    first_matmul = [check for check in suites.cpu_library_checks() if check.name.startswith("matmul")][:1]
    monkeypatch.setattr(suites, "cpu_library_checks", lambda: first_matmul)

    def forget():
        for name in ("_fault_of", "_warn_once"):
            monkeypatch.setattr(cpu_self_test, name, cache(getattr(cpu_self_test, name).__wrapped__))

    forget()
    return forget


@needs_two_sets
def test_the_engine_and_the_gate_fall_back_to_the_next_set(new_process, tiny, monkeypatch, caplog):
    plant(monkeypatch, "linear", slightly_large, FASTEST)
    config = EngineConfig(tiny)
    assert identify(config, ModelPlan.for_target(config)).backend == f"cpu {SLOWER[0]}"
    assert Rig(tiny).engine.runner.backend.library.isa == SLOWER[0]
    assert caplog.text.count(f"Using the slower {SLOWER[0]} kernels, because the {FASTEST} kernels failed") == 1
    assert make_backend(config, tests_cpu=False).library.isa == FASTEST  # the doctor still examines it


def test_a_named_set_that_is_wrong_stops_the_start(new_process, tiny, monkeypatch):
    plant(monkeypatch, "linear", slightly_large, FASTEST)
    with pytest.raises(ConfigError, match=rf"the {FASTEST} kernels failed .*matmul.* Leave cpu_isa out"):
        Rig(tiny, cpu_isa=FASTEST)


def test_the_start_stops_if_no_set_is_right(new_process, tiny, monkeypatch):
    plant(monkeypatch, "linear", slightly_large)
    with pytest.raises(ConfigError, match="No other instruction set passes"):
        Rig(tiny)


def test_a_later_start_tests_only_another_processor_or_build(new_process, monkeypatch):
    runs = []
    monkeypatch.setattr(suites, "run_all", lambda *arguments: runs.append(arguments))

    def runs_after_a_start():
        new_process()
        cpu_self_test.sound_instruction_set(None)
        return len(runs)

    assert [runs_after_a_start(), runs_after_a_start()] == [1, 1]
    monkeypatch.setattr(cpu_self_test.host, "processor_name", lambda: "another")
    assert runs_after_a_start() == 2
    monkeypatch.setattr(cpu_self_test, "source_digest", lambda: "another")
    assert runs_after_a_start() == 3


def test_a_failure_holds_until_its_file_is_deleted(new_process, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ConfigError):
        plant(patch, "linear", slightly_large)
        cpu_self_test.sound_instruction_set(FASTEST)
    new_process()
    (file,) = (tmp_path / "kernels").iterdir()
    with pytest.raises(ConfigError, match=f"deleting {file} repeats the test"):
        cpu_self_test.sound_instruction_set(FASTEST)
    file.unlink()
    new_process()
    assert cpu_self_test.sound_instruction_set(FASTEST) == FASTEST
