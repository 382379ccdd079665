"""Reads the notations that look like arithmetic and are not: dates, times, numerals in a base, and codes."""

import re

from lockstep.rl.rewards.math.spelling import TEXT_MARK
from lockstep.rl.rewards.math.values import Date, Numeral, Text, Time, Value
from lockstep.rl.rewards.math.vocabulary import NUMBER_WORDS, month

YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)(?:[ T]00:00(?::00)?)?")
YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})")
MONTH_FIRST = re.compile(r"(?P<month>[A-Za-z]+)\.? (?P<day>\d\d?)(?:(?: ?, ?| )(?P<year>\d{4}))?")
DAY_FIRST = re.compile(r"(?P<day>\d\d?)(?: of |[ -])(?P<month>[A-Za-z]+)(?:\.?(?:, ?|[ -])(?P<year>\d{4}))?")
CLOCK = re.compile(r"([01]?\d|2[0-4])((?: ?: ?[0-5]\d){0,2})(?: (?i:([ap]m)|o'clock))?")
IN_BASE = re.compile(r"\(?(-?[\dA-F]*\d[\dA-F.]*|[A-F]{2,})\)? ?(?:_ ?\{? ?|\(?(?:in )?base[ -])(\w+) ?[})]?")
PREFIXED = re.compile(r"0(x(?=[\dA-Fa-f]+$)|b(?=[01]+$)|o(?=[0-7]+$))(\w+)")
PREFIX_BASES = {"x": 16, "b": 2, "o": 8}
# A range, a score, a telephone number, a version, a path such as A-C-B, or a date whose fields could be any.
CODE = re.compile(r"\d+(?:-\d+)+|\d+(?:/\d+){2,}|[A-Z](?: ?- ?[A-Z]){2,}")


def read_notation(text: str) -> Value | None:
    """None if the text is in none of these notations."""
    text = text.replace(TEXT_MARK, " ")
    value = _date(text) or _time(text) or _numeral(text)
    if value is None and CODE.fullmatch(text):
        return Text(text)
    return value


def _date(text: str) -> Date | None:
    if date := YEAR_FIRST.fullmatch(text):
        return Date(int(date[1]), int(date[3]), int(date[4]))
    if date := YEAR_LAST.fullmatch(text):
        smaller, larger = sorted([int(date[1]), int(date[3])])
        is_order_clear = larger > 12 or smaller == larger
        return Date(int(date[4]), smaller, larger) if is_order_clear else None
    date = MONTH_FIRST.fullmatch(text) or DAY_FIRST.fullmatch(text)
    number = month(date["month"]) if date else None
    if date and number:
        year = int(date["year"]) if date["year"] else None
        return Date(year, number, int(date["day"]))
    return None


def _time(text: str) -> Time | None:
    clock = CLOCK.fullmatch(text)
    if not clock or text.isdecimal():
        return None
    minutes_and_seconds = [int(field) for field in re.findall(r"\d+", clock[2])] or [0]
    half = clock[3].lower() if clock[3] else None
    return Time((int(clock[1]), *minutes_and_seconds), half)


def _numeral(text: str) -> Numeral | None:
    if numeral := PREFIXED.fullmatch(text):
        return Numeral(numeral[2].upper(), PREFIX_BASES[numeral[1]])
    if numeral := IN_BASE.fullmatch(text):
        base = int(numeral[2]) if re.fullmatch(r"\d\d?", numeral[2]) else NUMBER_WORDS.get(numeral[2].lower())
        return Numeral(numeral[1], base) if base else None
    return None
