from types import SimpleNamespace
from unittest import mock

import pytest

from benchmarks import cards

GIB = 2**30


@pytest.fixture
def driver(monkeypatch):
    """One card, with GiB by process id in `held`."""
    fake = mock.Mock(held={}, **{"nvmlDeviceGetCount.return_value": 1})
    fake.nvmlDeviceGetMemoryInfo = lambda _: SimpleNamespace(used=GIB * sum(fake.held.values()))
    fake.nvmlDeviceGetComputeRunningProcesses.side_effect = lambda _: [
        SimpleNamespace(pid=pid, usedGpuMemory=GIB * gib) for pid, gib in fake.held.items()
    ]
    monkeypatch.setattr(cards, "pynvml", fake)
    return fake


@pytest.mark.parametrize(("pids", "peak"), [({7, 8}, 5), ({70, 80}, 45)], ids=["known ids", "the host's ids"])
def test_the_peak_is_of_the_runs_own_processes_and_a_steady_run_is_left_alone(driver, pids, peak):
    watch = cards.PeakWatch()
    for driver.held in [{1: 40}, *[{1: 40, 7: 2, 8: 3}] * 9, {7: 4}]:
        watch.read(pids)
    assert watch.gib == peak and driver.nvmlDeviceGetComputeRunningProcesses.call_count == 3
