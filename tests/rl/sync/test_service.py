import asyncio
from types import SimpleNamespace

import pytest
import torch

from lockstep.rl.errors import SyncError
from lockstep.rl.flat_tensors import AdapterUpdate, FlatTensors
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.sync.service import AdapterLoader, gather_adapter
from tests.coroutines import in_event_loop, settle
from tests.models import model_spec, random_adapter

ADAPTERS = [AdapterUpdate.of(version) for version in range(3)]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.popitem(), "down_proj.lora_B.weight is missing"),
        (lambda tensors: tensors.update({"decoder.layers.9.mlp.x": torch.zeros(1)}), "layers.9.mlp.x' has no serving"),
        (lambda tensors: tensors.update({key: t.T for key, t in tensors.items()}), r"is \[128, 4\], not \[4, 128\]"),
    ],
)
def test_nothing_is_sent_unless_the_trainers_adapter_is_whole(models, edit, message):
    spec = model_spec(models("text"))
    names = Checkpoint(models("text")).names
    tensors = {names.to_megatron(name): tensor for name, tensor in random_adapter(spec).items()}
    edit(tensors)
    trainer = SimpleNamespace(export_adapter=lambda keys: FlatTensors.of(tensors, torch.bfloat16))
    with pytest.raises(SyncError, match=message):
        gather_adapter(trainer, names, spec.adapter, 1)


class Scene:
    """A loader, a sampler that only records its loads, and callers that hold it until they are let go."""

    def __init__(self):
        self.loader = AdapterLoader(self)
        self.events = []
        self.can_load = asyncio.Event()
        self.can_load.set()
        self.refused_version = None
        self.releases = {}

    async def load_adapter(self, adapter):
        self.events.append(f"load {adapter.version}")
        await self.can_load.wait()
        if adapter.version == self.refused_version:
            raise SyncError("refused")

    async def enter(self, name, version):
        async def hold():
            async with self.loader.serving(ADAPTERS[version]):
                self.events.append(name)
                await self.releases[name].wait()

        self.releases[name] = asyncio.Event()
        task = asyncio.create_task(hold())
        await settle()
        return task

    async def leave(self, name):
        self.releases[name].set()
        await settle()


@in_event_loop
async def test_callers_of_one_adapter_run_together_and_another_waits_for_the_last():
    scene = Scene()
    await scene.enter("first", version=0)
    await scene.enter("second", version=0)
    await scene.enter("other", version=1)
    await scene.leave("first")
    assert scene.events == ["load 0", "first", "second"]
    await scene.leave("second")
    assert scene.events[3:] == ["load 1", "other"]


@in_event_loop
async def test_a_caller_of_the_loaded_adapter_does_not_overtake_one_that_waits():
    scene = Scene()
    await scene.enter("first", version=0)
    await scene.enter("other", version=1)
    await scene.enter("late", version=0)
    await scene.leave("first")
    await scene.leave("other")
    assert scene.events == ["load 0", "first", "load 1", "other", "load 0", "late"]


@in_event_loop
async def test_a_caller_that_is_cancelled_while_it_waits_or_runs_holds_nobody_up():
    scene = Scene()
    running = await scene.enter("running", version=0)
    waiting = await scene.enter("waiting", version=1)
    await scene.enter("last", version=2)
    for task in (waiting, running):
        assert scene.events == ["load 0", "running"]
        task.cancel()
        await settle()
    assert scene.events[2:] == ["load 2", "last"]


@in_event_loop
async def test_after_a_cancelled_load_the_earlier_adapter_is_loaded_again():
    scene = Scene()
    await scene.loader.load(ADAPTERS[0])
    scene.can_load.clear()
    loading = await scene.enter("cancelled", version=1)
    loading.cancel()
    scene.can_load.set()
    await scene.enter("next", version=0)
    assert scene.events == ["load 0", "load 1", "load 0", "next"]


@in_event_loop
async def test_nobody_runs_under_an_adapter_that_was_refused():
    scene = Scene()
    scene.refused_version = 1
    for name in ("first", "second"):
        caller = await scene.enter(name, version=1)
        with pytest.raises(SyncError, match="refused"):
            await caller
    await scene.enter("other", version=0)
    assert scene.events == ["load 1", "load 1", "load 0", "other"]
