"""A side or a run that fails or hangs costs only itself."""

import os
import sys
import time
from dataclasses import replace
from functools import partial
from operator import methodcaller

import psutil
import pytest

from benchmarks.comparison import sides
from benchmarks.watched_run import watch_run


def runs(*times):
    return [{"seconds": seconds} for seconds in times]


def test_a_side_or_a_work_that_fails_costs_no_other_its_figures_and_no_process_stays():
    before = set(psutil.Process().children())
    found = sides.Measurements()
    works = {"raises": methodcaller("pop", "missing"), "work": methodcaller("copy")}
    good = sides.Side("good", {"seconds": 1.0}.copy, 30, works, {"once": methodcaller("copy")})
    later = replace(good, name="later", gib=10, passing_gib=11)
    hosts = list(map(sides.Host, [replace(good, name="dies", start=partial(os._exit, 1)), good, later]))
    first, second = sides.waves(hosts, 80)
    saved = []
    sides.measure(first, 2, 1, 60, found, lambda: saved.append(sum(map(len, found.runs.values()))))
    hosts[2].close()
    assert found.runs == {"good/work": runs(1, 1), "good/once": runs(1)}
    assert list(found.failures) == ["dies", "good/raises"] and second == hosts[2:]
    assert saved == [0, 0, 1, 2, 3]
    assert not [p for p in set(psutil.Process().children()) - before if "spawn_main" in " ".join(p.cmdline())]


@pytest.mark.slow
def test_a_side_that_hangs_is_ended_and_the_others_go_on():
    found = sides.Measurements()
    good = sides.Side("good", {"seconds": 1.0}.copy, 0, {"work": methodcaller("copy")})
    hosts = list(map(sides.Host, [replace(good, name="hangs", start=partial(time.sleep, 600)), good]))
    hosts[1].submit(sides._import, ()).result(300)
    sides.measure(hosts, 1, 0, 5, found)
    assert found.runs == {"good/work": runs(1)} and found.failures == {"hangs": "hangs gave no answer in 5 s"}


def test_a_run_that_finishes_no_step_is_ended(tmp_path):
    before = set(psutil.Process().children())
    command = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
    with pytest.raises(TimeoutError, match="finished no step"):
        watch_run([], tmp_path / "run", 0.2, with_memory=False, command=command)
    assert set(psutil.Process().children()) <= before
