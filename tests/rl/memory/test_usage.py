import torch

from lockstep.rl.memory import usage
from lockstep.rl.memory.units import GIB


def test_a_plan_gets_the_least_memory_and_the_hungriest_backward_pass_of_any_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (12, 0)].__getitem__)
    monkeypatch.setattr(usage, "_free_bytes", [20 * GIB + 1, 30 * GIB].__getitem__)
    for num_gpus, has_fla in ((1, True), (2, False)):
        monkeypatch.setattr(torch.cuda, "device_count", lambda num_gpus=num_gpus: num_gpus)
        assert usage.measure_devices("cuda") == usage.DeviceInfo(20 * GIB, has_fla)
