import signal

import pytest

from rl.errors import WorkerLost
from rl.interrupts import uninterrupted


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
