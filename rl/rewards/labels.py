"""Finds the labels that a built-in reward could never score, or would score for another value than was meant.

The driver checks every row, so this takes microseconds a label and imports nothing heavy.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lockstep.rl.rewards.numerals import CURRENCY_SIGNS, MINUS_SIGNS
from lockstep.rl.rewards.text import visible

MAX_NUMBER = 60  # characters, with its unit
MAX_WORDS = 30  # in a label for `math` that marks no answer

SIGN = rf"[+\-{MINUS_SIGNS}]?"
UNIT = r"(?: ?[^\W\d_][^\d,]*| ?°\w?)?"
SPREADSHEET_ERROR = re.compile(r"#(?:N/A|NV|(?:DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC|WERT)!|NAME\?|#{3,})|Err:5\d\d")
FORCED_TEXT = re.compile(r"""="[^"]*"|'-?\d[\d./]*""")
SHORTENED = re.compile(rf"{SIGN}\d[.,]\d{{5}}E\+1\d")
QUOTED_LIST = re.compile(r"""\[\s*(['"]).*\1\s*\]""", re.DOTALL)
ACCOUNTS_NEGATIVE = re.compile(
    rf"[{CURRENCY_SIGNS}]? ?\( ?(?:[{CURRENCY_SIGNS}] ?\d[\d., ]*|\d[\d. ]*|\d[\d., ]*[%{CURRENCY_SIGNS}]"
    r"|\d{1,3}(?:,\d{3})+\.\d\d|\d{1,3}(?:\.\d{3})+,\d+) ?\)"
    rf"|\d[\d., ]*[\-{MINUS_SIGNS}]"
)
MISSING = re.compile(rf"nan|NaN|NA|N/A|n/a|<NA>|null|NULL|\\N|[{CURRENCY_SIGNS}]?[\-{MINUS_SIGNS}?. ]*")
MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
MADE_DATE = re.compile(rf"(?i)\d\d?(?:-|\. ?)(?:{MONTH})|(?:{MONTH})-\d\d")
FORMULA = re.compile(r"=[A-Z]+\(.*\)|=.*\b[A-Z]\d+\b.*")
WORKED_SOLUTION = re.compile(r"\n#### *-?\d[\d,.]*\Z")  # as in GSM8K
MARKED = re.compile(r"(?i)\\boxed|####|answer")

# These depend on the other labels and on the file.
DECIMAL_COMMA = re.compile(rf"{SIGN}\d+,(?:\d{{1,2}}|\d{{4,}}){UNIT}|{SIGN}(?:0|\d{{4,}}),\d{{3}}{UNIT}")
LAKHS = re.compile(rf"[₹$]?{SIGN}\d\d?(?:,\d\d)+,\d{{3}}(?:\.\d+)?")
COMMA_OR_POINT = re.compile(rf"[^\d.,(\[\\]*[1-9]\d{{0,2}}[.,]\d{{3}}(?: ?[%{CURRENCY_SIGNS}]|{UNIT})")
LEADING_NAME = re.compile(r"^(?:[^\W\d]+\.? ?=? ?|≈ ?)")  # as in x = 3,5 and USD 3,5
PAIR = re.compile(r"\(\d+,\d+\)")
USES_DECIMAL_COMMA = re.compile(r"\D*(?:\d{1,3}(?:[. ]\d{3})+,\d+|\d{1,3}(?:\.\d{3}){2,}|\d+,\d\d?(?= ?[%€E]))\D*\d*")
USES_DECIMAL_POINT = re.compile(r"\D*(?:[\d,]*\.(?:\d\d?|\d{4,})|0\.\d+|\d{1,3}(?:,\d{3}){2,})\D*")


@dataclass(frozen=True)
class Column:
    """What a file and its labels show of how it writes numbers."""

    delimiter: str | None
    has_latex: bool
    has_decimal_commas: bool
    has_decimal_points: bool

    @property
    def has_semicolons(self) -> bool:
        """Spreadsheets separate cells by semicolons where the comma is the decimal mark."""
        return self.delimiter == ";"


def label_problem(reward_name: str, label: Any) -> str | None:
    """Why a built-in reward cannot use this label, whatever the other labels are, and the fix. None if it can.

    The text follows "row 3 has the label '(7)', which". `reward_name` is the value of `--reward`.
    """
    if isinstance(label, list | tuple):
        return next(filter(None, (label_problem(reward_name, item) for item in label)), None)
    if not isinstance(label, str) or label.isdecimal():
        return None
    text = visible(label)
    if not text:
        return "has only invisible characters. Fill it in, or remove the row."
    if SPREADSHEET_ERROR.fullmatch(text):
        return "is a spreadsheet's error. Fill it in, or remove the row."
    if FORCED_TEXT.fullmatch(text):
        return "has the marks that make a spreadsheet keep a cell as text. Remove them."
    if SHORTENED.fullmatch(text):
        return "is how a spreadsheet shortens a long number. Write all its digits, or a small e if these are all."
    if reward_name in ("math", "f1") and QUOTED_LIST.fullmatch(text):
        return "is a list saved as text. Save the data as JSONL or Parquet, where a label can be a list of answers."
    if reward_name not in ("math", "f1") and WORKED_SOLUTION.search(text):
        return "is a worked solution, which no answer would equal. Use --reward math, or leave out --label-key."
    return _math_problem(text) if reward_name == "math" else None


def first_label_problem(
    reward_name: str, labels: Iterable[Any], delimiter: str | None = None
) -> tuple[int, str] | None:
    """The index of a label of one file that a built-in reward cannot use, and the text of `label_problem` for it.

    It also finds numbers that could mean two things, given the other labels and the `delimiter` of a CSV file.
    """
    first_rows: dict[str, int] = {}  # of each text that is more than digits
    for index, label in enumerate(labels):
        if problem := label_problem(reward_name, label):
            return index, problem
        for item in label if isinstance(label, list | tuple) else [label]:
            if isinstance(item, str) and not item.isdecimal():
                first_rows.setdefault(visible(item), index)
    column = Column(
        delimiter=delimiter,
        has_latex=any("\\" in text for text in first_rows),
        has_decimal_commas=any(USES_DECIMAL_COMMA.fullmatch(text) for text in first_rows if len(text) < MAX_NUMBER),
        has_decimal_points=any(USES_DECIMAL_POINT.fullmatch(text) for text in first_rows if len(text) < MAX_NUMBER),
    )
    ambiguity = _math_ambiguity if reward_name == "math" else _text_ambiguity
    for text, index in first_rows.items():
        if problem := ambiguity(text, column):
            return index, problem
    return None


def _math_ambiguity(text: str, column: Column) -> str | None:
    # Among formulas, as in MATH, 3,5 is two solutions, (1,234) a point and (7) the number of an option.
    is_option = column.has_latex and column.delimiter is None and re.fullmatch(r"\(\d\)", text)
    if ACCOUNTS_NEGATIVE.fullmatch(text) and not is_option:
        return "is how accounts write a negative number. Write it with a minus in front, or as the number alone."
    if column.has_semicolons or not column.has_latex:
        number = LEADING_NAME.sub("", text) if column.has_semicolons else text
        if problem := _list_or_number(number):
            return problem
        is_number = column.has_semicolons or (column.delimiter and re.search(r",\d{3}\)", text))
        if is_number and PAIR.fullmatch(text):
            return f"may be a negative number or a pair. Write it with a minus, or as {text.replace(',', ', ')}."
    return _decimals_or_thousands(text, column)


def _text_ambiguity(text: str, column: Column) -> str | None:
    """The other rewards compare text, so only a table's cell may stand for something else."""
    if column.delimiter is None:
        return None
    problem = None
    if QUOTED_LIST.fullmatch(text):
        problem = "may be a list of right answers. Save the data as JSONL, where a label can be a list."
    elif ACCOUNTS_NEGATIVE.fullmatch(text):
        problem = "is how accounts write a negative number. Write it with a minus in front."
    elif column.has_semicolons:
        problem = _list_or_number(text) or _decimals_or_thousands(text, column)
    return f"{problem} If it is meant as text, save the data as JSONL." if problem else None


def _list_or_number(text: str) -> str | None:
    if DECIMAL_COMMA.fullmatch(text):
        return f"may have a decimal comma or be a list. Write {text.replace(',', '.')} or {text.replace(',', ', ')}."
    if LAKHS.fullmatch(text):
        return f"may be one number or a list. Write {text.replace(',', '')} or {text.replace(',', ', ')}."
    return None


def _decimals_or_thousands(text: str, column: Column) -> str | None:
    """`2,125` and `1.234` are read as in English, unless the file gives a reason to doubt that."""
    is_in_doubt = column.has_decimal_commas or (column.has_semicolons and not column.has_decimal_points)
    if not is_in_doubt or not COMMA_OR_POINT.fullmatch(text):
        return None
    whole = re.sub(r"[.,](\d{3})", r"\1", text, count=1)
    decimal = re.sub(r"[.,](\d{3})", r".\g<1>0", text, count=1)
    return f"may have thousands or decimals in this file. Write {whole} or {decimal}."


def _math_problem(text: str) -> str | None:
    if MISSING.fullmatch(text):
        return "stands for a missing value. Fill it in, or remove the row."
    if MADE_DATE.fullmatch(text):
        return "is the date that a spreadsheet makes of a fraction or a range. Write the value, or the date in full."
    if FORMULA.fullmatch(text):
        return "is a spreadsheet's formula. Save its value instead."
    braces = re.sub(r"\\.", "", text)
    if braces.count("{") != braces.count("}"):
        return "has a brace without its partner, so no box can hold it. Complete it."
    if len(re.findall(r"(?<![\\\w])[^\W\d_]{2,}", text)) > MAX_WORDS and not MARKED.search(text):
        return r"is a long text that marks no answer. Put the answer in \boxed{}, or name its column with --label-key."
    return None
