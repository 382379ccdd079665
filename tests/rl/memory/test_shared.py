"""Memory that processes share by name, and memory that is given back between turns."""

import os
import signal
import time
import uuid
from contextlib import ExitStack, closing

import psutil
import pytest
import torch

from lockstep.rl.memory import shared
from lockstep.rl.memory.backend import for_device
from tests.hosts import Host

SIZE = (64 << 20) + 3
_held = []


def hold(name, device, value, marker=None):
    """Return the sum of the named bytes, which this process sets to `value` if nobody has them."""

    def fill(data):
        if marker:
            marker.touch()
            time.sleep(60)
        data.fill_(value)

    _held.append(shared.shared_memory(name, SIZE, device, fill))
    return read()


def read():
    low, high = _held[-1].aminmax()
    assert low == high and len(_held[-1]) == SIZE
    return int(low)


def write():
    _held[-1].zero_()
    read()


def kill(host):
    process = psutil.Process(next(iter(host.pool._processes)))
    process.send_signal(signal.SIGKILL)
    host.pool.shutdown()
    host.pool._processes = {}


@pytest.fixture
def new_host():
    with ExitStack() as hosts:
        yield lambda: hosts.enter_context(closing(Host()))


@pytest.fixture
def name():
    return uuid.uuid4().hex


def test_memory_lives_as_long_as_any_holder_and_no_longer(new_host, name, device):
    first, second, third, fourth = (new_host() for _ in range(4))
    assert first.run(hold, name, device, 1) == 1
    assert second.run(hold, name, device, 2) == 1
    assert second.run(hold, name + "other", device, 5) == 5
    kill(first)
    assert third.run(hold, name, device, 3) == 1
    kill(second)
    assert third.run(read) == 1
    kill(third)
    assert fourth.run(hold, name, device, 4) == 4


def test_a_waiting_process_takes_over_from_one_that_dies_while_it_fills(new_host, name, device, tmp_path):
    first, second = new_host(), new_host()
    marker = tmp_path / "filling"
    first.pool.submit(hold, name, device, 1, marker)
    deadline = time.monotonic() + 60
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    waiting = second.pool.submit(hold, name, device, 2)
    time.sleep(0.3)
    assert not waiting.done()
    kill(first)
    assert waiting.result(60) == 2


def test_a_failed_fill_leaves_the_name_free(new_host, name, device):
    host = new_host()
    with pytest.raises(TypeError):
        host.run(hold, name, device, "no number")
    assert host.run(hold, name, device, 2) == 2


def test_no_holder_can_write(new_host, name):
    """Both engines read these bytes, so the check of their logprobs could not notice a change."""
    writer, reader = new_host(), new_host()
    cpu = torch.device("cpu")
    assert writer.run(hold, name, cpu, 1) == reader.run(hold, name, cpu, 2) == 1
    with pytest.raises(RuntimeError, match="terminated abruptly"):
        writer.run(write)
    assert reader.run(read) == 1


def hold_as_another_user(name):
    os.seteuid(12345)
    return hold(name, torch.device("cpu"), 2)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_nothing(new_host, name):
    new_host().run(hold, name, torch.device("cpu"), 1)
    with pytest.raises(RuntimeError, match="Another user"):
        new_host().run(hold_as_another_user, name)


def release_and_acquire(device):
    memory = for_device(device).releasable(SIZE)
    address = memory.data.data_ptr()
    memory.data.fill_(7)
    assert memory.data.max() == 7
    before = psutil.Process().memory_info().rss
    memory.release()
    freed = before - psutil.Process().memory_info().rss
    memory.acquire()
    return freed, memory.data.data_ptr() == address, int(memory.data.max())


def test_released_memory_is_free_and_comes_back_as_zeros_at_its_address(new_host, device):
    freed, has_its_address, largest = new_host().run(release_and_acquire, device)
    assert has_its_address and largest == 0
    assert device.type == "cuda" or freed > 0.9 * SIZE
