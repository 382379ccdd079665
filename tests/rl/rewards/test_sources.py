import functools
import os
import re
import subprocess
import sys
import threading

import numpy as np
import pytest

from lockstep.rl.pool import Pool
from lockstep.rl.rewards.loading import load_object
from lockstep.rl.rewards.scoring import Scorer, prepare_environment
from lockstep.rl.rewards.sources import find_sources
from lockstep.rl.task.environment import Environment
from tests.rl.rewards.common import WAIT, sample

REWARD = """
import importlib, importlib.util, json, pathlib
import pytest, lockstep
import near

spec = importlib.util.spec_from_file_location("by_path", pathlib.Path(__file__).parent / "far/by_path.py")
by_path = importlib.util.module_from_spec(spec)
spec.loader.exec_module(by_path)

def reward(sample):
    from kit.inner import late
    import loose.leaf
    if sample.label == "never":
        import broken, absent
        importlib.import_module(f"graders.{sample.label}")
    return late.VALUE + importlib.import_module("named").VALUE

class Game(lockstep.Environment):
    def step(self, sample):
        return None
"""
IMPORTED = {
    "mine.py": REWARD,
    "near.py": "import deep",
    "deep.py": "import near",
    "far/by_path.py": "",
    "kit/__init__.py": "",
    "kit/inner/__init__.py": "",
    "kit/inner/late.py": "from .. import sibling\nVALUE = 1",
    "kit/sibling.py": "",
    "loose/leaf.py": "",
    "named.py": "VALUE = 2",
    "graders/__init__.py": "",
    "graders/code.py": "",
    "broken.py": "def (",
}
UNUSED = {"notes.py": "", "kit/unused.py": ""}
SCRIPT = """
import dataclasses, functools, pathlib, re, sys, threading
import near
from lockstep.rl.rewards.sources import find_sources

STEPS = {steps}
WORDS = {{"a", "b", "c", "d", frozenset("xyz")}}
HERE = pathlib.Path(__file__).resolve().parent
TEXT = str(HERE / "words.txt")

@dataclasses.dataclass
class Judge:
    lock: object
    def __call__(self, sample, scale):
        return near, WORDS, HERE, TEXT, sample.response in {{"e", "f", "g"}}

for given in ("mine.py:reward", functools.partial(Judge(object()), scale=re.compile("a").match)):
    print(find_sources(given, "--reward").digest)
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def project(tmp_path, monkeypatch):
    write(tmp_path, IMPORTED | UNUSED)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in ("near", "deep"):
        sys.modules.pop(name, None)


def digest(given):
    return find_sources(given, "--reward").digest


def test_a_change_in_any_imported_file_of_the_users_is_noticed_and_no_other(pool, project):
    spec = f"{project}/mine.py:reward"
    assert set(find_sources(spec, "--reward").files) == {project / name for name in IMPORTED}
    assert "kit" not in sys.modules
    before = Scorer(spec, pool, {}).imported_sources()
    for name, text in (IMPORTED | UNUSED).items():
        (project / name).write_text(text + "\nCHANGED = 1")
        assert (Scorer(spec, pool, {}).imported_sources() != before) == (name in IMPORTED), name
        (project / name).write_text(text)
    assert Scorer(spec, pool, {}).source() == REWARD.encode()


def test_an_environments_imports_and_an_instances_attributes_are_noticed(pool, project):
    spec = f"{project}/mine.py:Game"
    game = load_object(spec, "--environment")()
    before = [prepare_environment(game, given, pool) for given in (spec, type(game), game)]
    (project / "deep.py").write_text("CHANGED = 1")
    after = [prepare_environment(game, given, pool) for given in (spec, type(game), game)]
    assert not set(before) & set(after)
    game.level = 2
    assert prepare_environment(game, game, pool) != after[2]


def test_an_edit_during_a_run_does_not_reach_a_worker(project):
    with Pool(1, WAIT) as pool:
        scorer = Scorer(f"{project}/mine.py:reward", pool, {})
        (project / "named.py").write_text("VALUE = 200")
        assert scorer.submit(sample()).result(WAIT).reward == 3


def test_the_digest_is_the_same_in_another_process_and_folder_with_other_settings_in_the_script(tmp_path):
    printed = []
    for number in (1, 2):
        folder = tmp_path / f"place {number}"
        write(folder, IMPORTED | {"script.py": "\n" * number + SCRIPT.format(steps=number)})
        environment = os.environ | {"PYTHONHASHSEED": str(number)}
        printed.append(subprocess.check_output([sys.executable, "script.py"], cwd=folder, env=environment))
    assert printed[0] == printed[1]
    assert len(set(printed[0].split())) == 2


def from_a_notebook(source):
    def make(value):
        scope = {"__name__": "__main__", "Environment": Environment, "functools": functools, "re": re, "np": np}
        exec(source.replace("VALUE", repr(value)), scope)
        return scope["reward"]

    return make


@pytest.mark.parametrize(
    "source",
    [
        "reward = lambda s: VALUE",
        "reward = (lambda weight: lambda s: weight)(VALUE)",
        "weight = VALUE\ndef reward(s, weight=weight): return weight",
        "weight = VALUE\ndef reward(s, *, weight=weight): return weight",
        "reward = functools.partial(lambda weight, s: weight, VALUE)",
        "reward = functools.partial(lambda s, weight: weight, weight=VALUE)",
        "WEIGHTS = {'a': [{VALUE}]}\ndef helper(): return WEIGHTS, helper\nreward = lambda s: [helper() for _ in s]",
        "@functools.cache\ndef helper(): return VALUE\nreward = lambda s: helper()",
        "search = re.compile('VALUE').search\nreward = lambda s: search(s.response)",
        "weights = np.array([VALUE])\nreward = lambda s: weights[0]",
        "class Judge:\n __slots__ = ('weight',)\n def go(self, s): pass\nj = Judge()\nj.weight = VALUE\nreward = j.go",
        "class Base(Environment):\n @property\n def limit(self): return VALUE\nclass reward(Base): pass",
    ],
)
def test_the_values_that_an_object_holds_are_noticed(source):
    make = from_a_notebook(source)
    assert digest(make(1)) == digest(make(1)) != digest(make(2))


def test_a_function_from_a_script_brings_the_files_that_its_body_imports(project):
    sys.path.append(str(project))
    reward = from_a_notebook("def reward(s):\n import named\n return named.VALU")(None)
    assert set(find_sources(reward, "--reward").files) == {project / "named.py"}


def test_values_that_cannot_be_read_do_not_stop_a_run():
    class Shy:
        def __getstate__(self):
            raise RuntimeError

    def holding(weight):
        chain = functools.reduce(lambda inner, _: [inner], range(5000), [])
        values = [Shy(), threading.Lock(), chain, 10**5000, weight]
        return lambda sample: values

    assert digest(holding(1)) == digest(holding(1)) != digest(holding(2))


def test_a_long_chain_of_imports_is_followed_to_its_end(project):
    write(project, {f"link{number}.py": f"def reward(s): import link{number + 1}" for number in range(400)})
    assert len(find_sources(f"{project}/link0.py:reward", "--reward").files) == 400
