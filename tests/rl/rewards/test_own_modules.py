"""The user's modules may have the names of Lockstep's folders."""

import subprocess
import sys

import pytest

REWARD = """
import launch, rl.grade, rollout, trainer

def reward(sample):
    import rl.late
    return rl.grade.VALUE + rl.late.VALUE + trainer.VALUE + rollout.VALUE + launch.VALUE
"""
VALUES = {"rl/grade.py": 1, "rl/late.py": 10, "trainer.py": 100, "rollout.py": 1000, "launch.py": 10000}
DRIVER = """
import pathlib, sys
from lockstep.rl.pool import Pool
from lockstep.rl.rewards.loading import load_object
from lockstep.rl.rewards.scoring import Scorer
from lockstep.rl.rewards.sources import find_sources

spec, *files = sys.argv[1:]
with Pool(1, 60) as pool:
    scorer = Scorer(spec, pool, {})
    print(load_object(spec, "--reward")(None), scorer.submit(None).result(60).reward)
digests = {scorer.imported_sources()}
for file in map(pathlib.Path, files):
    file.write_text(file.read_text() + "  # edited")
    digests.add(find_sources(spec, "--reward").digest)
print(len(digests) - 1)
"""


@pytest.mark.parametrize(("has_init", "is_run_from_there"), [(True, True), (False, True), (False, False)])
def test_they_import_as_the_users_in_driver_and_worker_and_their_edits_are_noticed(
    tmp_path, has_init, is_run_from_there
):
    project = tmp_path / "project"
    (project / "rl").mkdir(parents=True)
    texts = {name: f"VALUE = {value}" for name, value in VALUES.items()}
    if has_init:
        texts["rl/__init__.py"] = ""
    for name, text in texts.items():
        (project / name).write_text(text)
    (project / "mine.py").write_text(REWARD)

    command = [sys.executable, "-c", DRIVER, f"{project}/mine.py:reward", *(project / name for name in texts)]
    printed = subprocess.check_output(command, cwd=project if is_run_from_there else tmp_path, text=True, timeout=120)
    assert printed.split() == ["11111", "11111.0", str(len(texts))]


def test_the_public_helpers_import_nothing_heavy():
    script = "import sys; from lockstep import MilesSample, final_text; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).split()
    assert {"torch", "numpy", "sympy", "aiohttp", "transformers"}.isdisjoint(modules)
