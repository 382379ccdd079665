"""Runs a command to its end while its processes are killed, stopped or asked to end, at seeded moments."""

import signal
import time
from contextlib import suppress

import psutil

from tests.launch.isolated import Isolated

VICTIMS = {  # by a part of the process's command line, and with the signal that it gets
    "trainer": ("ray::Trainer", signal.SIGKILL),
    "sampler": ("ray::Sampler", signal.SIGKILL),
    "scheduler": ("import spawn_main", signal.SIGKILL),
    "hung sampler": ("ray::Sampler", signal.SIGSTOP),
    "hung scheduler": ("import spawn_main", signal.SIGSTOP),
    "driver": (None, signal.SIGKILL),
    "sigterm": (None, signal.SIGTERM),
    "ctrl-c": (None, signal.SIGINT),
}
EARLY = ("trainer", "sampler", "driver")  # these may also strike while workers start


def survive(arguments, folder, faults, draw, early_share=0.0, **variables):
    """Each fault strikes a few steps after the last one, or else soon after it. Returns all the output."""
    faults = list(faults)
    output = ""
    while True:
        with Isolated(arguments, folder, **variables) as command:
            while faults and command.process.poll() is None:
                strike(command, faults.pop(0), draw, early_share)
            status = command.process.wait(600)
            command.wait_for_orphans()
            output += command.log.read_text()
            assert command.alive() == [] and status in (0, -signal.SIGKILL, 130, 143), output
        if status == 0:
            assert not faults, "the run ended before its faults"
            return output


def strike(command, fault, draw, early_share=0.0):
    def num_steps():
        return command.log.read_text().count("logprob diff")

    def num_replaced():
        return command.log.read_text().count("Replacing it")

    def victims():
        found[:] = [process for process in command.alive() if title in " ".join(_title(process))]
        return found

    if fault == "trainer and sampler":  # so that nobody has the weights
        wanted = num_steps() + 2
        command.wait_until(lambda: num_steps() >= wanted, 400)
        before = num_replaced()
        for process in command.alive():
            if any(VICTIMS[side][0] in " ".join(_title(process)) for side in ("trainer", "sampler", "scheduler")):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        command.wait_until(lambda: num_replaced() >= before + 2, 400)
        return
    title, number = VICTIMS[fault]
    found = []
    is_early = fault in EARLY and draw.random() < early_share
    moment = time.monotonic() + draw.uniform(1, 25)
    wanted = num_steps() + draw.randint(2, 4)
    command.wait_until(lambda: num_steps() >= wanted or (is_early and time.monotonic() > moment), 400)
    time.sleep(draw.uniform(0, 0.6))
    print(f"{fault} after {num_steps()} steps of this start", flush=True)
    if title is None:
        command.process.send_signal(number)
        command.process.wait(120)
    else:
        command.wait_until(victims)
        before = num_replaced()
        with suppress(psutil.NoSuchProcess):
            draw.choice(found).send_signal(number)
        if number == signal.SIGKILL and not is_early:
            command.wait_until(lambda: num_replaced() > before)


def _title(process):
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []
