from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.math_reward import disagreements, read
from examples.gsm8k_reward import reward as gsm8k_reward
from rl.rewards import exact, f1, math, regex
from rl.rewards.scoring import Scorer
from tests.rl.rewards.common import THINKING, WAIT, sample, score

# math-verify's own alarm would cancel the one that pytest-timeout sets.
pytestmark = pytest.mark.timeout(600, method="thread")


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        (r"So \boxed{42}.", "42", 1),
        (r"So \boxed{41}.", "42", 0),
        ("The answer is 42.", "42", 1),
        ("", "42", 0),
        ("1" * 6000, "1", 0),
        (r"\boxed{41}" + " No, I slipped in the last step." * 3 + r"\boxed{42}", "42", 1),
        (r"\boxed{42}" + " No, I slipped in the last step." * 3 + r"\boxed{41}", "42", 0),
        (r"\boxed{41} and \boxed{42}", "42, 41", 1),
        (r"\boxed{41} or \boxed{42}", "42", 0),
        (r"\boxed{2125}", "2,125", 1),
        (r"\boxed{25}", "025", 1),
        (r"\boxed{142}", 142.0, 1),
        (r"\boxed{0}", 0, 1),
        (r"\boxed{0.00005}", 5e-5, 1),
        (r"\boxed{\dfrac{14}{3}}", r"\frac{14}{3}", 1),
        (r"\boxed{5}", r"$\frac{10}{2}$", 1),
        (r"\boxed{0.5}", ["3", r"\frac12"], 1),
        (r"\boxed{4}", ["3", r"\frac12"], 0),
        ("Give the answer as a percentage: 33.333...%, or 33%\n#### 33", "33", 1),
        ("Give the answer as a percentage: 20%\n#### 21", "20", 0),
        ("#### 1\nThe answer is 42.", "42", 1),
        (r"\boxed{(3,pi/2)}", r"\left( 3, \frac{\pi}{2} \right)", 1),
        (r"\boxed{18+2pi}", r"18+2\pi", 1),
        (r"\boxed{3√2}", r"\sqrt{18}", 1),
        (r"\boxed{12^{\mathrm{th}} grade}", "12", 1),
        (r"\boxed{.0000673}", ".0000672", 0),
        (r"\boxed{6.72 \times 10^{-5}}", ".0000672", 1),
        (r"\boxed{\frac{1}{2^{99}}}", r"\frac{1}{2^{98}}", 0),
        (r"\boxed{0.333333}", r"\frac13", 1),
        (r"\boxed{4210_6}", "4210_{5}", 0),
        (r"\boxed{4210}", "4210_{5}", 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_math_reward(response, label, expected):
    assert math.reward(sample(response, label)) == expected


def test_math_scores_the_references_1_and_wrong_answers_0(real):
    """All of MATH-500. Of GSM8K a fixed part, and every row whose label or wording is of a kind that has misled it."""
    rows = read(real / "data/gsm8k/test.jsonl") + read(real / "data/gsm8k/train.jsonl")
    tricky = [row for row in rows if "answer" in row["answer"].lower() or not row["answer"].split()[-1].isdecimal()]
    assert len(tricky) > 100
    assert disagreements(read(real / "data/math500/math500_test.json") + rows[::40] + tricky) == []


def test_math_agrees_with_the_examined_model_answers(real):
    files = [read(real / f"data/math500/math500_{name}_answers.json") for name in ("gpt", "qwen3")]
    assert [len(rows) - len(disagreements(rows)) for rows in files] == [481, 299]


def test_math_works_from_any_thread(pool):
    with ThreadPoolExecutor(1) as threads:
        scored = threads.submit(score, "math", pool, sample(r"\boxed{\frac{1}{3}}", "1/3"))
        assert scored.result(WAIT).reward == 1


def test_an_answer_that_math_verify_gives_up_on_is_not_a_0(monkeypatch):
    monkeypatch.setattr(math, "SECONDS", 1)
    with pytest.raises(TimeoutError, match="math-verify gave up"):
        math.reward(sample(r"\boxed{9^{9^{9^9}}}"))


@pytest.mark.parametrize("reward", [math.reward, exact.reward, f1.reward, regex.build(r"regex:(\d+)")])
@pytest.mark.parametrize(
    ("one", "expected"),
    [
        (sample("42"), 1),
        (sample("42", rendered="assistant\n<think>\n\n</think>\n\n"), 1),
        (sample("7</think>\n\n42", rendered=THINKING), 1),
        (sample("42</think>\n\n7", rendered=THINKING), 0),
        (sample("42", rendered=THINKING), 0),
        (sample("<think> 42"), 0),
        (sample("7</think><think> 42", rendered=THINKING), 0),
    ],
)
def test_only_what_follows_the_thinking_is_graded(reward, one, expected):
    assert reward(one) == expected


@pytest.mark.parametrize(
    ("spec", "response", "label", "expected"),
    [
        ("exact", " Paris\n", "Paris", 1),
        ("exact", "paris", "Paris", 0),
        ("exact", "cafe\u0301", ["tea", "café"], 1),
        ("exact", "142", 142.0, 1),
        ("exact", "142.0", 142.0, 1),
        ("f1", "The Eiffel Tower!", "eiffel tower", 1),
        ("f1", "a tall tall tower", "tall iron tower of Paris", 2 * 2 / (3 + 5)),
        ("f1", "Rome", ["Paris", "Rome, Italy"], 2 / 3),
        ("f1", "«ЖИЗНЬ»", "жизнь", 1),
        ("f1", "北京市。", "北京", 2 * 2 / (3 + 2)),
        ("f1", "", "A", 0),
        ("f1", "a.", "A", 1),
        (r"regex:Answer: (\w+)", "Answer: B. No. Answer: C", "C", 1),
        (r"regex:Answer: (\w+)", "Answer: C. No. Answer: B", "C", 0),
        (r"regex:Answer: (\w+)", "C", "C", 0),
        (r"regex:^\d+$", "\n\n12\n", None, 1),
        (r"regex:^\d+$", "12 eggs", None, 0),
    ],
)
def test_the_other_text_rewards(pool, spec, response, label, expected):
    assert score(spec, pool, sample(response, label)).reward == pytest.approx(expected)


@given(st.text().filter(str.strip), st.text().filter(str.strip))
def test_f1_is_symmetric_and_1_for_equal_texts(one, other):
    assert f1.reward(sample(one, one)) == 1
    assert 0 <= f1.reward(sample(one, other)) == f1.reward(sample(other, one)) <= 1


def test_the_rewards_that_compare_with_a_label_say_so(pool):
    specs = {"math": True, "exact": True, "f1": True, "regex:(a)": True, "regex:(?:a)": False}
    assert {spec: Scorer(spec, pool, {}).needs_label for spec in specs} == specs
    assert "the label is None" in score("exact", pool, sample("None", None)).failure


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
