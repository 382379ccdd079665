"""SGLang carries on with stock code when a hook fails, so each way of failing has to be loud."""

import multiprocessing

import pytest

from lockstep.rl.config import RolloutConfig
from lockstep.rl.errors import RunError, UserError
from lockstep.rollout.actor import start_sampler
from tests.models import model_spec


def hook_something_that_is_gone():
    from lockstep.rollout.patches import hooks

    hooks.apply({"layers.sampler.no_such_function": lambda: None})


def start_with_stock_sampler():
    from types import SimpleNamespace
    from unittest import mock

    from lockstep.rollout.patches import hooks

    def start(self, **_):
        report = {"live_classes": [*hooks.LIVE_CLASSES[:2], "Sampler"]}
        self._scheduler_init_result = SimpleNamespace(scheduler_infos=[report])

    with mock.patch.multiple(hooks.Engine, __init__=start, shutdown=lambda self: None):
        hooks.HookedEngine(None, None, SimpleNamespace(mailbox=None), device="cuda")


def test_a_hook_that_does_not_apply_stops_the_start(host):
    with pytest.raises(RunError, match=r"no layers\.sampler\.no_such_function to hook"):
        host.run(hook_something_that_is_gone)
    with pytest.raises(RunError, match=r"SGLang is running .*'Sampler'"):
        host.run(start_with_stock_sampler)


def children_after_a_refused_start(spec):
    with pytest.raises(UserError, match="MTP head") as _holds_the_frames:
        start_sampler(spec, RolloutConfig(speculate=1), None, 60.0, "cpu")
    children = multiprocessing.active_children()
    for child in children:
        child.join(5)
    return [child for child in children if child.is_alive()]


def test_a_start_that_is_refused_leaves_no_scheduler_waiting(host, models):
    assert host.run(children_after_a_refused_start, model_spec(models("llama"))) == []


def positions_where_sglangs_kernel_cannot_be_built():
    import torch
    from sglang.srt.model_executor import forward_batch_info

    from lockstep.rollout.patches import hooks

    def build_with_nvcc(lengths):
        raise FileNotFoundError("nvcc")

    forward_batch_info.clamp_position = build_with_nvcc  # as on a GPU
    hooks.apply(hooks.scheduler_hooks(None, None, None, False))
    positions = forward_batch_info.clamp_position(torch.tensor([0, 1, 7], dtype=torch.int32))
    return positions.tolist(), positions.dtype == torch.int64


def test_decoding_needs_no_cuda_toolkit(host):
    assert host.run(positions_where_sglangs_kernel_cannot_be_built) == ([0, 0, 6], True)
