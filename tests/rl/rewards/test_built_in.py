from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from examples.gsm8k_reward import reward as gsm8k_reward
from lockstep.rl.rewards import exact, f1, math, regex
from lockstep.rl.rewards.scoring import Scorer
from lockstep.rl.rewards.text import visible
from tests.rl.rewards.common import THINKING, WAIT, sample, score

# The math reward's own alarm would cancel the one that pytest-timeout sets.
pytestmark = pytest.mark.timeout(600, method="thread")


def test_math_works_from_any_thread(pool):
    with ThreadPoolExecutor(1) as threads:
        scored = threads.submit(score, "math", pool, sample(r"\boxed{\frac{1}{3}}", "1/3"))
        assert scored.result(WAIT).reward == 1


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


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("5", "-5"),
        ("5", "\u22125"),
        ("$5", "-$5"),
        ("314", "3.14"),
        ("x2", "x^2"),
        ("31.4", "3.14"),
        ("35", "3,5"),
        ("5", ".5"),
        ("12", "1/2"),
        ("430", "4:30"),
        ("1020", "10-20"),
        ("23", "2^3"),
        ("23", "2³"),
        ("11/2", "1½"),
        ("1e5", "1e-5"),
        ("x", "-x"),
        ("x<5", "x>5"),
        ("5", ">5"),
        ("C", "C++"),
        ("C", "C#"),
        ("A+", "A-"),
    ],
)
def test_f1_keeps_the_marks_that_change_a_value(one, other):
    assert f1.reward(sample(one, other)) == 0
    assert f1.reward(sample(other, one)) == 0
    assert f1.reward(sample(f"**{other}**.", other)) == 1


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        ("1000", "1,000", 1),
        ("1,000 km", "1000 km", 1),
        ("$5.", "5", 1),
        ("50%", "50", 1),
        ("-5", "\u22125", 1),
        ("1990-1991", "1990\u20131991", 1),
        ("- covid19", "COVID-19", 1),
        ("US", "U.S.", 1),
        ("vitamin", "vitamin A", 2 / 3),
    ],
)
def test_f1_drops_the_marks_that_change_nothing(response, label, expected):
    assert f1.reward(sample(response, label)) == expected


@pytest.mark.parametrize(
    ("pattern", "response", "right", "piece"),
    [
        (r"(\d+)", "It is -5.", "-5", "5"),
        (r"(\d+)", "It is 3.14.", "3.14", "14"),
        (r"(\d+)", "It is .5", ".5", "5"),
        (r"(\d+)", "It is 1,250", "1,250", "250"),
        (r"(\d+)", "It is 1e-5", "1e-5", "5"),
        (r"Answer: (\w+)", "Answer: 3.14", "3.14", "3"),
        (r"Answer: (\d)", "Answer: 42", "42", "4"),
        (r"(\d+)", "Pages 3-5", "5", "-5"),
        (r"(\d+)", "1,2,3", "3", "1,2,3"),
        (r"(\d+)\.\d+", "It is 3.14", "3", "3.14"),
    ],
)
def test_regex_captures_a_whole_number_unless_the_pattern_splits_it(pattern, response, right, piece):
    reward = regex.build(f"regex:{pattern}")
    assert reward(sample(response, right)) == 1
    assert reward(sample(response, piece)) == 0


@pytest.mark.parametrize(("response", "label"), [("5", "-5"), ("314", "3.14"), ("25", "025"), ("3.1", "3.10")])
def test_exact_drops_no_digit_and_no_sign(response, label):
    assert exact.reward(sample(response, label)) == 0


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.text().filter(visible), st.text().filter(visible))
def test_f1_is_1_for_equal_texts_and_never_more(one, other):
    assert f1.reward(sample(one, one)) == 1
    assert 0 <= f1.reward(sample(one, other)) <= 1


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.text("ab c-,", min_size=1).filter(visible), min_size=2, max_size=2))
def test_f1_of_words_is_symmetric(texts):
    one, other = texts
    assert f1.reward(sample(one, other)) == f1.reward(sample(other, one))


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
        (sample("Hm. The answer is 42.", 42), (0.2, 1)),
        (sample("It is 41 or 42"), (0, 0)),
        (sample("So it is 1/42"), (0, 0)),
        (sample("Hm. The answer is 42", truncated=True), (0, 0)),
    ],
)
def test_the_gsm8k_example_scores_format_and_correctness_apart(one, parts):
    assert tuple(gsm8k_reward(one).values()) == parts
