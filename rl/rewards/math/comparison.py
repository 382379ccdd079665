"""Decides whether an answer is the label's value. Throughout, `right` is the label and `given` the answer."""

import math
import re
from collections.abc import Callable, Sequence

import sympy
from math_verify.grader import sympy_expr_eq

from lockstep.rl.rewards.math import latex
from lockstep.rl.rewards.math.quantities import is_rounding, same_expression, same_quantity
from lockstep.rl.rewards.math.reading import read
from lockstep.rl.rewards.math.spelling import TEXT_MARK, respell
from lockstep.rl.rewards.math.values import (
    Bracketed,
    Choice,
    Listing,
    Matrix,
    Named,
    Numeral,
    Quantity,
    Ratio,
    Region,
    Relation,
    Restated,
    Text,
    Time,
    Value,
)
from lockstep.rl.rewards.math.vocabulary import measure

COMPOUND_NAME = re.compile(r"[-+^/]|\\frac|^[a-z]{2}$")  # with one of these, `name = value` is an equation
OPTION = re.compile("[A-Ja-j]")


def is_equal(label: str, answer: str) -> bool:
    """Whether the answer is the label, each read whole. Values that cannot be compared differ."""
    if max(len(label), len(answer)) > latex.MAX_LENGTH:
        return label.split() == answer.split()
    right = respell(label)
    given = respell(answer)
    if not right or not given:
        return False
    if _key(right) == _key(given):
        return True
    try:
        return _same(read(right), read(given))
    except Exception:  # SymPy raises many kinds on nonsense. A timeout is a BaseException, so it passes.
        return False


def _key(text: str) -> str:
    """The text without what does not count in any answer: most spaces, and the case of words."""
    text = re.sub(r"(?<![\\A-Za-z])[^\W\d_]{2,}", _word_key, text)
    text = re.sub(r"([_^])\{(\w)\}", r"\1\2", text)
    return re.sub(r"(?<!\d)[ ~]|[ ~](?!\d)", "", text)


def _word_key(word: re.Match[str]) -> str:
    symbol = measure(word[0]) or ""
    if len(symbol) > 1:
        return symbol
    return word[0].casefold() if len(word[0]) > 3 and not _case_counts(word[0]) else word[0]


def _case_counts(text: str) -> bool:
    """Whether the letters are symbols and no words, as in `Co`, `CO2` and `AaBb`."""
    letters = "".join(filter(str.isalpha, text))
    if len(letters) <= 2:
        return letters.lower() not in ("no", "up", "on", "ok")
    return text.isalnum() and text[1:] not in (text[1:].lower(), text[1:].upper())


def _same(right: Value, given: Value) -> bool:
    match right, given:
        case Restated(), _:
            return any(_same(form, given) for form in _forms(right))
        case _, Restated():
            return any(_same(right, form) for form in _forms(given))
        case Choice(), Choice():
            return right.letter == given.letter
        case Choice(), _:
            return _same(read(right.letter), given) or _same(right.content, given)
        case _, Choice():
            return _same(right, read(given.letter)) or _same(right, given.content)
        case _ if _is_region(right) or _is_region(given):
            return _same_region(right, given)
        case Listing(), Listing():
            return _same_listing(right, given)
        case _, Listing():
            return _is_listed(right, given)
        case Listing(), Named(value=Listing() | Bracketed()):
            return _same(right, given.value)
        case Listing(), Bracketed(brackets="()" | "[]"):
            return _may_be_tuple(right) and _in_order(right.items, given.items)
        case Listing(items=[item]), _:
            return _same(item, given)
        case (Named() | Relation(), _) | (_, Named()):
            return _same_statement(right, given)
        case Bracketed(), Bracketed():
            is_interval = len(right.items) == 2
            return (right.brackets == given.brackets or not is_interval) and _in_order(right.items, given.items)
        case (Matrix(), Matrix() | Bracketed()) | (Bracketed(), Matrix()):
            return _same_matrix(right, given)
        case _:
            return _same_single(right, given)


def _same_single(right: Value, given: Value) -> bool:
    """Compares values that have no other values in them."""
    match right, given:
        case Quantity(), Quantity():
            is_same_option = bool(OPTION.fullmatch(right.text)) and right.text.lower() == given.text.lower()
            return is_same_option or same_quantity(right, given)
        case Time(), Time():
            return _same_time(right, given)
        case (Time() as time, Quantity() as hour) | (Quantity() as hour, Time() as time) if not any(time.fields[1:]):
            return time.half is not None and hour.unit is None and hour.value == time.fields[0]
        case (Ratio() | Time(), _) | (_, Ratio() | Time()):
            return _proportional(_terms(right), _terms(given))
        case Numeral(), Numeral():
            return right.base == given.base and right.digits.lstrip("0") == given.digits.lstrip("0")
        case (Numeral() as numeral, Quantity() | Text() as other) | (
            Quantity() | Text() as other,
            Numeral() as numeral,
        ):
            return numeral.digits.lstrip("0") == other.text.upper().lstrip("0")
        case Text(), Text():
            return _words_key(right.text) == _words_key(given.text)
        case (Text() as words, Quantity() as product) | (Quantity() as product, Text() as words):
            return _is_written_out(words, product)
        case _:
            return right == given


def _words_key(text: str) -> str:
    is_words = not re.search(r"[\\^_+=(]", text) and not _case_counts(text)
    return _key(re.sub(rf"^(?:the|an?)[ {TEXT_MARK}](?=\w\w)", "", text.casefold()) if is_words else text)


def _is_written_out(words: Text, product: Quantity) -> bool:
    """Whether the letters are the same, or `product` multiplies them by name, as `c \\cdot b \\cdot a` does `abc`."""
    if _words_key(words.text) == _words_key(product.text):
        return product.unit is None
    value = latex.expression(words.text) if re.search("[A-Za-z]", words.text) else None
    return value is not None and not product.text.isalpha() and same_expression(value, product.value)


def _forms(restated: Restated) -> list[Quantity]:
    """The forms that count. `41 = 42` has none, and of two units, only the last counts."""
    first = restated.first
    last = restated.last
    if first.unit and last.unit and first.unit != last.unit:
        return [last]
    return [first, last] if is_rounding(last, first) or is_rounding(first, last) else []


def _in_order(rights: Sequence[Value], givens: Sequence[Value]) -> bool:
    return len(rights) == len(givens) and all(map(_same, rights, givens))


def _in_any_order[T](rights: Sequence[T], givens: Sequence[T], same: Callable[[T, T], bool]) -> bool:
    if len(rights) != len(givens):
        return False
    unmatched = list(givens)
    for right in rights:
        index = next((index for index, given in enumerate(unmatched) if same(right, given)), None)
        if index is None:
            return False
        del unmatched[index]
    return True


def _same_listing(right: Listing, given: Listing) -> bool:
    """`x = 1, y = 2` may come in any order with its names, and only in this order without them."""
    if len(_names(right)) > 1 and not _names(given):
        return _in_order(right.items, given.items)
    return _in_any_order(right.items, given.items, _same)


def _names(listing: Listing) -> set[str]:
    """The names of the items. The roots x_1 and x_2 have one name."""
    return {re.sub(r"^x_\d$", "x", _key(item.name)) for item in listing.items if isinstance(item, Named)}


def _is_listed(right: Value, given: Listing) -> bool:
    """Whether a list stands for one value: as its forms, as in `1/2 or 0.5`, or as the coordinates of a tuple."""
    if isinstance(right, Named) and isinstance(right.value, Listing | Bracketed):
        return _same(right.value, given)
    if (given.joint == "or" or len(given.items) == 1) and all(_same(right, item) for item in given.items):
        return True
    if not isinstance(right, Bracketed) or right.brackets != "()" or not _may_be_tuple(given):
        return False
    items = list(given.items)
    names = [item.name for item in items if isinstance(item, Named)]
    if len(names) == len(items) and set(names) <= set("xyz"):
        items = [items[names.index(name)] for name in sorted(names)]
    return len(set(names)) == len(names) and _in_order(right.items, items)


def _may_be_tuple(listing: Listing) -> bool:
    """Whether the items may be coordinates. Two without names are not, or the roots 2, 4 would be the interval."""
    return len(_names(listing)) > 1 or (listing.joint == "," and len(listing.items) > 2)


def _same_statement(right: Value, given: Value) -> bool:
    """Compares values of which one has a name or is a relation."""
    if not isinstance(right, Named | Relation):
        return isinstance(given, Named) and _same(right, given.value)
    if isinstance(right, Named) and not COMPOUND_NAME.search(right.name):
        if not isinstance(given, Named | Relation):
            return _same(right.value, given)
        if isinstance(given, Named) and _same_name(right.name, given.name):
            return _same(right.value, given.value)
        # `x = 5` is a solution, and `2x = 10` still the question.
        if not isinstance(right.value, Quantity) or not right.value.value.free_symbols:
            return False
    rights = _conditions(right)
    return bool(rights) and _in_any_order(rights, _conditions(given), _same_condition)


def _same_name(right: str, given: str) -> bool:
    names = sorted([_key(right), _key(given)])
    is_graph = names[1] == "y" and names[0].endswith("(x)")
    is_root = names[0] == "x" and bool(re.fullmatch(r"x_\d", names[1]))
    return names[0] == names[1] or is_graph or is_root


def _conditions(value: Value) -> Sequence[tuple[str, sympy.Expr]]:
    if isinstance(value, Relation):
        return value.conditions
    if isinstance(value, Named) and isinstance(value.value, Quantity):
        name = latex.expression(value.name)
        return [] if name is None else [("=", name - value.value.value)]
    return []


def _same_condition(right: tuple[str, sympy.Expr], given: tuple[str, sympy.Expr]) -> bool:
    """Whether one is a multiple of the other, by a positive number in an inequality."""
    if right[0] != given[0]:
        return False
    factor = sympy.simplify(right[1].doit() / given[1].doit())
    if not factor.is_number or not factor.is_finite or factor.is_zero:
        return False
    return right[0] in "=≠" or bool(factor.is_positive)


def _is_region(value: Value) -> bool:
    if isinstance(value, Listing):
        names = _names(value)
        return len(names) <= 1 and any(map(_is_region, value.items))
    return isinstance(value.value if isinstance(value, Named) else value, Region)


def _same_region(right: Value, given: Value) -> bool:
    names = [_names(value if isinstance(value, Listing) else Listing((value,), ",")) for value in (right, given)]
    if len(names[0] | names[1]) > 1:
        return False
    rights = _numbers(right)
    givens = _numbers(given)
    if rights is None or givens is None:
        return False
    return bool(sympy_expr_eq(rights, givens, float_rounding=15, numeric_precision=15))


def _numbers(value: Value) -> sympy.Set | None:
    """The value as a set of numbers, if it can be one."""
    match value:
        case Region():
            return value.numbers.doit()
        case Named():
            return _numbers(value.value)
        case Quantity():
            return sympy.FiniteSet(value.value.doit())
        case Bracketed(items=[Quantity() as start, Quantity() as end]):
            is_open = [bracket in "()" for bracket in value.brackets]
            interval = sympy.Interval(start.value.doit(), end.value.doit(), is_open[0], is_open[1])
            return None if interval.is_empty else interval
        case Listing():
            parts = [_numbers(item) for item in value.items]
            if None in parts:
                return None
            # `x > 0, x ≠ 1` are conditions that hold together, and `x < 0, x > 1` cannot be.
            common = sympy.Intersection(*parts)
            return sympy.Union(*parts) if value.joint != "," or common.is_empty else common
    return None


def _same_matrix(right: Value, given: Value) -> bool:
    """A tuple is a row or a column, and a list of lists is a matrix."""
    if isinstance(right, Matrix) and isinstance(given, Matrix):
        return len(right.rows) == len(given.rows) and all(map(_in_order, right.rows, given.rows))
    return _same(_as_tuple(right), _as_tuple(given))


def _as_tuple(value: Value) -> Value:
    if isinstance(value, Bracketed) and value.brackets in ("()", "[]"):
        return Bracketed("()", tuple(map(_as_tuple, value.items)))
    if not isinstance(value, Matrix):
        return value
    rows = [row[0] if len(row) == 1 else Bracketed("()", row) for row in value.rows]
    return rows[0] if len(rows) == 1 else Bracketed("()", tuple(rows))


def _same_time(right: Time, given: Time) -> bool:
    """An am or pm on one side alone is fine, and so is the 24-hour clock."""
    if right.half and given.half:
        return right.half == given.half and _seconds(right) == _seconds(given)
    return right.fields == given.fields or _seconds(right) == _seconds(given)


def _seconds(time: Time) -> int:
    """Since midnight."""
    hours = time.fields[0]
    if time.half:
        hours = hours % 12 + 12 * (time.half == "pm")
    return 3600 * hours + 60 * time.fields[1] + sum(time.fields[2:])


def _terms(value: Value) -> Sequence[sympy.Expr]:
    """The value as a ratio. What looks like a time is one only in its lowest terms, as 9:16 is and 4:30 is not."""
    match value:
        case Ratio():
            return value.terms
        case Time(half=None) if math.gcd(*value.fields) == 1:
            return [sympy.Integer(field) for field in value.fields]
        case Quantity(unit=None, is_percent=False):
            return [value.value, sympy.S.One]
    return []


def _proportional(rights: Sequence[sympy.Expr], givens: Sequence[sympy.Expr]) -> bool:
    if not rights or len(rights) != len(givens):
        return False
    if any(term.doit() == 0 for term in [*rights, *givens]):
        return all(map(same_expression, rights, givens))
    return all(
        same_expression(right / rights[0], given / givens[0]) for right, given in zip(rights, givens, strict=True)
    )
