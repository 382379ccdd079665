from types import SimpleNamespace
from unittest import mock

from benchmarks import cards

GIB = 2**30


def test_the_peak_leaves_out_what_the_card_held_before(monkeypatch):
    used = iter([40, 42, 45, 44])
    driver = mock.Mock(**{"nvmlDeviceGetCount.return_value": 1})
    driver.nvmlDeviceGetMemoryInfo = lambda _: SimpleNamespace(used=GIB * next(used))
    monkeypatch.setattr(cards, "pynvml", driver)
    watch = cards.PeakWatch()
    for _ in range(3):
        watch.read()
    assert watch.gib == 5
