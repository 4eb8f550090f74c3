"""What the host does in a step of the CUDA code path, counted on the null device."""

import cProfile
import pstats

import pytest

from specserve.bench import host_table


@pytest.mark.parametrize("mode", host_table.MODES)
def test_a_step_has_at_most_four_uploads_one_download_and_one_wait(mode):
    """The one wait is for the step before, once this one is queued."""
    _, calls = host_table.measure(mode, num_requests=3, context=40, num_steps=8)
    assert 1 <= calls["uploads"] <= 4
    assert calls["downloads"] == calls["waits"] == 1


def test_a_long_context_takes_no_more_python_calls_than_a_short_one(monkeypatch):
    profiles = []

    def clock():
        """The benchmark reads it just before and just after the steps that it times."""
        profiles[-1].disable() if profiles[-1].getstats() else profiles[-1].enable()
        return 0.0

    monkeypatch.setattr(host_table.time, "process_time", clock)
    for context in (64, 4096):
        profiles.append(cProfile.Profile())
        host_table.measure("eagle3", num_requests=2, context=context, num_steps=16)
    short, long = (pstats.Stats(profile).total_calls for profile in profiles)
    assert 1000 < long < 1.05 * short
