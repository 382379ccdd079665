"""Numbers as people and spreadsheets write them: grouped digits, decimal commas and exponents."""

import re
from decimal import Decimal

MINUS_SIGNS = "\u2010\u2011\u2012\u2013\u2014\u2212\ufe63\uff0d"
CURRENCY_SIGNS = "$€£¥₹₽₩₺₪₫฿¢"
SPACES = " \u00a0\u2002\u2003\u2007\u2008\u2009\u200a\u202f"

_MARKS = f",{SPACES}'\u2019_"
_EXPONENT = r"[eE][+-]?\d{1,3}"
# Each pattern's groups are the whole part and the decimals.
_WITH_POINT = re.compile(rf"(\d*|[1-9]\d{{0,2}}(?:[{_MARKS}]\d{{3}})+)(?:\.(\d+))?")
_WITH_COMMA = re.compile(rf"(\d+|[1-9]\d{{0,2}}(?:[.{SPACES}'\u2019]\d{{3}})+)(?:,(\d+))?")
_NUMBER = re.compile(rf"([+\-{MINUS_SIGNS}]?)([\d.][\d.{_MARKS}]*?)({_EXPONENT})?")


def plain_number(text: str, has_decimal_comma: bool = False) -> str | None:
    """The number that `text` is, with only digits, a minus and a point. None if it is no number, or could be two.

    `2,125` and `1.234` are read as in English. `3,5` may be a list, so it is a number only with `has_decimal_comma`.
    """
    number = _NUMBER.fullmatch(text)
    if not number:
        return None
    sign, digits, exponent = number.groups()
    parts = _WITH_POINT.fullmatch(digits)
    if not parts:
        parts = _WITH_COMMA.fullmatch(digits)
        if not parts:
            return None
        could_be_list = parts[1].isdecimal() and not re.match(r"0\d", parts[2]) and not exponent
        if could_be_list and not has_decimal_comma:
            return None
    plain = re.sub(r"\D", "", parts[1]) or "0"
    if parts[2]:
        plain += f".{parts[2]}"
    if exponent:
        plain = format(Decimal(plain + exponent), "f")
    return plain if sign in ("", "+") else f"-{plain}"
