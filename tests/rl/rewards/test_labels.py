import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.math_reward import read
from lockstep.rl.rewards import exact, f1, math, regex
from lockstep.rl.rewards.labels import first_label_problem, label_problem
from tests.rl.rewards.common import sample

# The math reward's own alarm would cancel the one that pytest-timeout sets.
pytestmark = pytest.mark.timeout(600, method="thread")

REWARDS = {"math": math.reward, "exact": exact.reward, "f1": f1.reward, r"regex:(\S+)": regex.build(r"regex:(\S+)")}


@pytest.mark.parametrize("name", REWARDS)
@pytest.mark.parametrize(
    ("label", "number"),
    [
        ("1.234,5", "1234.5"),
        ("12 000", "12000"),
        ("12\u00a0000", "12000"),
        ("12\u202f000,5", "12000.5"),
        ("1'234.5", "1234.5"),
        ("1,450,000", "1450000"),
        ("1.450.000", "1450000"),
        ("0,05", "0.05"),
        ("\u22125", "-5"),
        ("1E-05", "0.00001"),
        ("1,5E+03", "1500"),
        ("142.0", "142"),
        ("\ufeff42\u200b", "42"),
    ],
)
def test_a_number_in_a_files_format_scores_for_the_number_meant(name, label, number):
    reward = REWARDS[name]
    assert label_problem(name, label) is None
    assert reward(sample(number, label)) == 1
    assert reward(sample(number + "1", label)) == 0


@pytest.mark.parametrize(
    ("label", "number"),
    [
        ("$1,234.50", "1234.5"),
        ("-$5", "-5"),
        ("$-5", "-5"),
        ("12 000,50 €", "12000.5"),
        ("€ 1.234,50", "1234.5"),
        ("12,5 €", "12.5"),
        ("CHF 1\u2019234", "1234"),
        ("3,5 %", "0.035"),
        ("1 1/2", "1.5"),
        ("5.", "5"),
        (r"\\frac{1}{2}", "0.5"),
    ],
)
def test_math_reads_a_label_with_a_currency_or_a_percent_sign(label, number):
    assert first_label_problem("math", [label], ";") is None
    assert math.reward(sample(rf"\boxed{{{number}}}", label)) == 1
    assert math.reward(sample(rf"\boxed{{{number}1}}", label)) == 0


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ("(70)", "negative"),
        ("($1,234.50)", "negative"),
        ("(1.234,5)", "negative"),
        ("7-", "negative"),
        ("#DIV/0!", "error"),
        ("######", "error"),
        ("nan", "missing"),
        (" $-   ", "missing"),
        ("2-Jan", "date"),
        ("1.23457E+11", "shortens"),
        ('="025"', "as text"),
        ("=SUM(A1:A3)", "formula"),
        ("['5', 'five']", "list"),
        (r"\frac{1}{2", "brace"),
        ("\u200b", "invisible"),
        ("We add the two and get five. " * 6, "marks no answer"),
        (["5", "(70)"], "negative"),
    ],
)
def test_a_label_that_could_never_score_is_refused_with_its_row(label, cause):
    index, problem = first_label_problem("math", ["1", 2.5, label, r"\pi"])
    assert index == 2
    assert cause in problem


@pytest.mark.parametrize(
    ("name", "labels", "delimiter", "index", "fix"),
    [
        ("math", ["1", "3,5"], ";", 1, "3.5 or 3, 5"),
        ("math", ["1", "3,5"], None, 1, "3.5 or 3, 5"),
        ("math", [r"\pi", "-3,25 kg"], ";", 1, "-3.25 kg"),
        ("math", ["1", "(7)"], None, 1, "minus"),
        ("math", [r"\pi", "(7)"], ";", 1, "minus"),
        ("exact", ["6 * 7 = 42\n#### 42"], None, 0, "--reward math"),
        ("math", ["x = 3,5"], ";", 0, "3.5"),
        ("math", ["1234,567"], ",", 0, "1234.567"),
        ("math", ["2,125"], ";", 0, "2125 or 2.1250"),
        ("math", ["1.234"], ";", 0, "1234 or 1.2340"),
        ("math", ["1.234", "1.234,5"], None, 0, "1234 or 1.2340"),
        ("math", ["1,23,456"], None, 0, "123456"),
        ("math", ["(1,234)"], ",", 0, "minus"),
        ("math", ["(3,50)"], ";", 0, "minus"),
        ("exact", ["Oslo", "3,5"], ";", 1, "3.5"),
        ("f1", ["(7)"], ",", 0, "minus"),
        ("exact", ["['Oslo', 'Christiania']"], ",", 0, "JSONL"),
    ],
)
def test_a_number_that_could_mean_two_things_in_its_file_is_refused(name, labels, delimiter, index, fix):
    found, problem = first_label_problem(name, labels, delimiter)
    assert found == index
    assert fix in problem


@pytest.mark.parametrize(
    ("name", "labels", "delimiter"),
    [
        ("math", ["3,5", "-2,1", "(1,234)", r"\frac12"], ","),
        ("math", ["2,125", "1.234", "3, 5", "(3,5)", "(C)", "-7", "x-", "None", "March 5"], ","),
        ("math", ["2,125", "1.234", "0.5"], ";"),
        ("math", [r"\frac12", "(3)"], None),
        ("math", [r"\left\{ x \right.", "We add the two and get five. " * 6 + r"\boxed{5}"], None),
        ("exact", ["3,5", "(7)", "['a', 'b']", "NaN", "{"], None),
        ("f1", ["Paris (France)", "1,000", "N/A"], ","),
    ],
)
def test_ordinary_labels_are_accepted(name, labels, delimiter):
    assert first_label_problem(name, labels, delimiter) is None


@pytest.mark.parametrize(("response", "expected"), [("1e-05", 1), ("0.00001", 1), ("1e-06", 0)])
def test_a_float_is_right_with_and_without_its_exponent(response, expected):
    assert exact.reward(sample(response, 1e-5)) == expected


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.integers(-(10**9), 10**9),
    st.integers(0, 4),
    st.sampled_from([("", ","), (".", ","), (" ", ","), ("\u00a0", ","), (",", "."), ("'", "."), ("", ".")]),
    st.sampled_from(["{}", "{} €", "${}", "{} kg", "{} EUR", "USD {}"]),
)
def test_a_number_in_any_locale_is_read_as_meant_or_refused(digits, places, marks, form):
    number = Decimal(digits).scaleb(-places)
    label = form.format(f"{number:,f}".translate(str.maketrans({",": marks[0], ".": marks[1]})))
    is_refused = first_label_problem("math", [label], ";") is not None
    assert is_refused or math.reward(sample(rf"\boxed{{{number:f}}}", label)) == 1


def test_every_real_label_is_accepted(real):
    data = real / "data"
    columns = [[row["answer"] for row in read(path)] for path in [*data.glob("math500/*"), data / "verl/amc.jsonl"]]
    columns += [[row["answer"].rpartition("#### ")[2] for row in read(path)] for path in data.glob("gsm8k/*")]
    for path in data.glob("verl/*.parquet"):
        rewards = pyarrow.parquet.read_table(path)["reward_model"].to_pylist()
        columns.append([reward["ground_truth"] for reward in rewards])
    assert len(columns) == 8
    for name in REWARDS:
        assert [first_label_problem(name, column, ",") for column in columns] == [None] * 8


def test_checking_labels_imports_no_algebra():
    code = "import sys, lockstep.rl.rewards.labels; sys.exit('sympy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[3], timeout=60)
