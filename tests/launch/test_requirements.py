"""A machine that cannot run on its GPU says so at once."""

import sysconfig
from dataclasses import replace

import pytest
import torch

from lockstep.launch.cli import main
from lockstep.launch.cluster import requirements
from lockstep.launch.demo import task as demo
from lockstep.launch.settings.resolve import DEMO


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """`machine(...)` pretends to have one GPU, by default with all that it needs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)

    def pretend(driver="580.95.05", capability=(9, 0), compiler="sh", has_headers=True):
        if has_headers:
            (tmp_path / "Python.h").touch()
        monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
        monkeypatch.setenv("CC", compiler)
        monkeypatch.setattr(requirements, "_driver_version", lambda: driver)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: driver >= "580")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")

    return pretend


LACKS = [
    ({"driver": "550.54.15"}, "driver is 550.54.15, and Lockstep needs 580"),
    ({"capability": (7, 5)}, "Tesla T4, is sm75"),
    ({"compiler": "no-such-cc"}, "needs a C compiler, and there is no no-such-cc"),
    ({"has_headers": False}, "Python.h, which is missing"),
]


@pytest.mark.parametrize(("lack", "message"), LACKS)
@pytest.mark.parametrize("command", ["train --data d.jsonl", "eval --eval-data d.jsonl", "verify"])
def test_a_lack_is_named_before_anything_is_read_or_started(machine, capsys, tmp_path, command, lack, message):
    machine(**lack)
    assert main([*command.split(), "--model", "owner/never-fetched"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "runs").exists()


@pytest.mark.parametrize("lack", [lack for lack, _ in LACKS])
def test_only_the_demo_falls_back_to_the_cpu_and_only_from_auto(machine, lack):
    machine(**lack)
    assert demo.on_a_usable_device(DEMO).device == "cpu"
    assert demo.on_a_usable_device(replace(DEMO, device="cuda")).device == "cuda"


def test_a_machine_that_lacks_nothing_keeps_its_gpu(machine):
    machine(capability=(8, 0))
    assert requirements.gpu_problems() == [] and demo.on_a_usable_device(DEMO).device == "auto"
