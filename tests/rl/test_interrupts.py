import signal
import time
from types import SimpleNamespace

import pytest

from rl import interrupts
from rl.errors import WorkerLost
from rl.interrupts import Terminated, interrupt_on_sigterm, uninterrupted


def test_a_signal_waits_for_the_end_of_the_block_even_if_that_fails():
    reached = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        signal.raise_signal(signal.SIGINT)
        reached.append(True)
        raise WorkerLost("which would have the run go on")
    assert reached


def test_a_second_signal_does_not_wait():
    reached = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        for count in range(2):
            signal.raise_signal(signal.SIGINT)
            reached.append(count)
    assert reached == [0]


@pytest.fixture
def let_the_echo_pass(monkeypatch):
    handler = signal.getsignal(signal.SIGTERM)
    interrupt_on_sigterm()
    later = time.monotonic() + 2 * interrupts.ECHO_SECONDS
    yield lambda: monkeypatch.setattr(interrupts, "time", SimpleNamespace(monotonic=lambda: later))
    signal.signal(signal.SIGTERM, handler)


def test_a_sigterm_that_arrives_twice_interrupts_once(let_the_echo_pass):
    with pytest.raises(Terminated):
        signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)
    let_the_echo_pass()
    with pytest.raises(Terminated):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("is_echo", [True, False])
def test_a_block_outlasts_the_echo_of_a_sigterm_but_not_a_later_one(let_the_echo_pass, is_echo):
    reached = []
    with pytest.raises(Terminated), uninterrupted():
        signal.raise_signal(signal.SIGTERM)
        if not is_echo:
            let_the_echo_pass()
        signal.raise_signal(signal.SIGTERM)
        reached.append(True)
    assert bool(reached) == is_echo
