import pytest

from specserve.doctor import peaks


@pytest.fixture(autouse=True)
def _short_measurements(monkeypatch):
    monkeypatch.setattr(peaks, "CPU_SECONDS", 0)
    monkeypatch.setattr(peaks, "CPU_READ_BYTES", 8 << 20)
