import signal
from types import SimpleNamespace

import pytest

from lockstep.rl import interrupts
from lockstep.rl.errors import WorkerLost
from lockstep.rl.interrupts import Terminated, interruptible, uninterrupted

either_signal = pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(interrupts, "time", clock)
    return clock


def raised_by(number):
    try:
        signal.raise_signal(number)
    except KeyboardInterrupt as interruption:
        return type(interruption)


def test_a_signal_waits_for_the_end_of_the_block_even_if_that_fails():
    reached = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        signal.raise_signal(signal.SIGINT)
        reached.append(True)
        raise WorkerLost("which would have the run go on")
    assert reached


def test_a_second_signal_does_not_wait_under_pythons_own_handler(clock):
    reached = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        for clock.now in (0, 5):
            signal.raise_signal(signal.SIGINT)
            reached.append(clock.now)
    assert reached == [0]


@either_signal
def test_a_signal_interrupts_and_its_echo_does_not(clock, number):
    before = signal.getsignal(number)
    wanted = Terminated if number == signal.SIGTERM else KeyboardInterrupt
    with interruptible():
        assert [raised_by(number) for clock.now in (0, 0.5, 5)] == [wanted, None, wanted]
    assert signal.getsignal(number) == before


@either_signal
@pytest.mark.parametrize(("delay", "finishes"), [(0.5, True), (5, False)])
def test_a_block_outlasts_an_echo_but_not_a_second_signal(clock, number, delay, finishes):
    reached = []
    with pytest.raises(KeyboardInterrupt), interruptible(), uninterrupted():
        for clock.now in (0, delay):
            signal.raise_signal(number)
        reached.append(True)
    assert bool(reached) == finishes


def test_a_background_job_goes_on_ignoring_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    with interruptible():
        raised = raised_by(signal.SIGINT)
    signal.signal(signal.SIGINT, before)
    assert raised is None


def test_sigterm_stays_sigterm_when_a_library_raises_it_anew():
    with pytest.raises(Terminated), interruptible():
        assert raised_by(signal.SIGTERM) is Terminated
        raise KeyboardInterrupt
