import pytest
import torch

from lockstep.rl.memory import usage
from lockstep.rl.memory.plans import DeviceInfo
from lockstep.rl.memory.units import GIB
from tests.dry_card import H200, L40S, RTX_5090


@pytest.mark.parametrize(
    ("cards", "wanted"),
    [
        ([H200], DeviceInfo(20 * GIB)),
        ([H200, L40S], DeviceInfo(20 * GIB, flash_processors=142)),
        ([RTX_5090, H200], DeviceInfo(20 * GIB, has_fla=False, flash_processors=170)),
    ],
)
def test_a_plan_gets_the_least_memory_and_the_hungriest_backward_pass_of_any_gpu(monkeypatch, cards, wanted):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[device.index])
    monkeypatch.setattr(usage, "_free_bytes", [20 * GIB + 1, 30 * GIB].__getitem__)
    assert usage.measure_devices("cuda") == wanted
