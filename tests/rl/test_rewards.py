import pytest

from examples.gsm8k_reward import reward as gsm8k_reward
from rl.errors import UserError
from rl.rewards.scoring import Scorer
from rl.samples import Row, Sample

THINKING = "assistant\n<think>\n"


def sample(response="", label="42", rendered="assistant\n", truncated=False):
    return Sample("Q", rendered, response, label, {"k": 2}, truncated, (1,), (2, 3), (0.0, 0.0), 0, 0, "f, line 3")


def scorer(tmp_path, source, timeout=5.0):
    (tmp_path / "mine.py").write_text(source)
    return Scorer(f"{tmp_path}/mine.py:reward", timeout)


@pytest.mark.parametrize(
    ("one", "expected"),
    [
        (sample(r"So \boxed{42}."), 1),
        (sample(r"So \boxed{41}."), 0),
        (sample("The answer is 42."), 1),
        (sample(""), 0),
        (sample(r"\boxed{7}</think>\boxed{42}", rendered=THINKING), 1),
        (sample(r"\boxed{42}</think>\boxed{7}", rendered=THINKING), 0),
        (sample(r"\boxed{42}", rendered=THINKING), 0),
        (sample(r"\boxed{2125}", "2,125"), 1),
        (sample(r"\boxed{25}", "025"), 1),
        (sample(r"\boxed{142}", 142.0), 1),
        (sample(r"\boxed{0.00005}", 5e-5), 1),
        (sample(r"\boxed{\dfrac{14}{3}}", r"\frac{14}{3}"), 1),
    ],
)
def test_the_math_reward(one, expected):
    assert Scorer("math", 30.0)([one])[0].reward == expected


def test_the_math_reward_needs_labels():
    with pytest.raises(UserError, match="line 3 has the label None"):
        Scorer("math", 1.0).check_labels([Row("Q", None, {}, "f, line 3")])


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_parts_are_kept_and_summed(tmp_path, keyword):
    score = scorer(tmp_path, f"{keyword} reward(s): return {{'a': s.metadata['k'], 'b': len(s.response_tokens) / 4}}")
    for _ in range(2):
        assert [(one.reward, one.parts) for one in score([sample()] * 2)] == [(2.5, {"a": 2.0, "b": 0.5})] * 2


def test_a_rate_limited_async_reward_may_take_longer_than_one_timeout_in_all(tmp_path):
    source = "from asyncio import *\nturn = Lock()\nasync def reward(s):\n async with turn: return await sleep(0.1, 1)"
    assert [one.reward for one in scorer(tmp_path, source, timeout=0.8)([sample()] * 12)] == [1] * 12


def test_a_module_in_the_working_directory_is_found(tmp_path, monkeypatch):
    (tmp_path / "my_rewards.py").write_text("def one(sample): return True")
    monkeypatch.chdir(tmp_path)
    assert Scorer("my_rewards:one", 1.0)([sample()])[0].reward == 1.0


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def reward(s): return 1 / 0", r'(?s)failed on a response to f, line 3.*mine\.py", line 1.*ZeroDivisionError'),
        ("async def reward(s): return s.nope", "AttributeError"),
        ("def reward(s): pass", "returned None"),
        ("def reward(s): return float('nan')", "returned nan"),
        ("def reward(s): return {'a': '1'}", "not a finite number"),
        ("import time\ndef reward(s):\n try: time.sleep(9)\n except Exception: return 0", "timed out"),
        ("import asyncio\nasync def reward(s): await asyncio.sleep(9)", "timed out"),
        ("import time\ndef reward(s):\n try: time.sleep(9)\n except: return 0", "timed out"),
        ("import time\nasync def reward(s): time.sleep(9)", "timed out"),
        ("def reward(s): raise TimeoutError('the judge')", "TimeoutError: the judge"),
        ("def reward(s): raise SystemExit(0)", "SystemExit"),
        ("def other(s): pass", "has no function reward"),
        ("def reward(a, b): pass", "must take one argument"),
        ("import nowhere", "No module named 'nowhere'"),
    ],
)
def test_a_broken_reward_stops_the_run_with_its_cause(tmp_path, source, message):
    with pytest.raises(UserError, match=message):
        scorer(tmp_path, source, timeout=0.3)([sample()])


@pytest.mark.parametrize(
    ("one", "parts"),
    [
        (sample("2000 + 125.\nThe answer is: $2125.", "2,125"), (0.2, 1)),
        (sample("So it is 42"), (0, 1)),
        (sample("Hm. The answer is 41."), (0.2, 0)),
        (sample("Hm. The answer is 42", truncated=True), (0, 0)),
    ],
)
def test_the_gsm8k_example_scores_format_and_correctness_apart(one, parts):
    assert tuple(gsm8k_reward(one).values()) == parts
