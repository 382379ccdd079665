"""Reads a respelled answer as a value: first its outer structure, and then each part."""

import itertools
import re

import sympy
from sympy.core.function import AppliedUndef

from lockstep.rl.rewards.math import latex
from lockstep.rl.rewards.math.notation import read_notation
from lockstep.rl.rewards.math.spelling import TEXT_MARK, closing_index, depths, trimmed
from lockstep.rl.rewards.math.units import split_amount
from lockstep.rl.rewards.math.values import (
    Bracketed,
    Choice,
    Listing,
    Matrix,
    Named,
    Quantity,
    Ratio,
    Region,
    Relation,
    Restated,
    Text,
    Value,
)
from lockstep.rl.rewards.math.vocabulary import NUMBER_WORDS, could_be_product
from lockstep.rl.rewards.numerals import plain_number

OR = re.compile(r",?[ ~]*(?<![A-Za-z])or(?![A-Za-z])|或")
SEMICOLON = re.compile(";")
COMMA = re.compile(r",?[ ~]*(?<![A-Za-z])and(?![A-Za-z])|[,;和]")
COLON = re.compile(r":|(?<=\d)[ ~]to[ ~](?=\d)")
EQUALS = re.compile("[=≈∈]")
COMPARISON = re.compile("[<>≤≥≠]")
CHOICE = re.compile(r"(?:(?i:option|choice)[ ~])?(?:\(([A-J])\)[.:]?|([A-J])[).:])(?:[ ~]+(.+))?")
ANOTHER_OPTION = re.compile(r"\([A-J]\)|\b[A-J][).:]|(?:^|\bor |\band )[A-J]$|^or\b")
NAMED_OPTION = re.compile(r"(?i:option|choice)[ ~]([A-J])")
TRAILING_OPTION = re.compile(r"(-?[\d.,/]+)[ ~]\(([A-J])\)")
MATRIX = re.compile(r"[(\[]? ?\\begin\{([pb]?matrix|array)\}(?:\{[lcr|]+\})?((?:(?!\\begin).)*)\\end\{\1\} ?[)\]]?")
SET_BUILDER = re.compile(r"[A-Za-z](?: ?∈ ?\\mathbb\{R\})? ?[|:](.*[<>≤≥≠].*)")
APPROXIMATELY = re.compile(r"(?i:about|approximately|approx\.?|roughly|exactly)[ ~]|[=≈]")
GLOSS = re.compile(r"([-$]*[\d.,/]+%?) \((?:or |≈ ?)?([^()]*[^\w()][^()]*|\d+)\)")  # as in 0.5 (50%)
WORDS = re.compile(r"[^\W\d_]+(?:[ ~'-][^\W\d_]+)*")
VARIABLE = re.compile(r"(?:[A-Za-z]|\\[a-z]+)(?:_(?:\w|\{[^{}]*\}))?")
SET_OPERATION = re.compile(r"\\(?:cup|cap|setminus|mathbb|emptyset)")
REGIONS = {
    "all real numbers": sympy.S.Reals,
    "all reals": sympy.S.Reals,
    "no solution": sympy.S.EmptySet,
    "no solutions": sympy.S.EmptySet,
    "empty set": sympy.S.EmptySet,
}
FLIPPED = {">": "<", "≥": "≤"}


def read(text: str) -> Value:
    """Any text is some value: at worst a `Text`."""
    text = trimmed(text)
    if not text:
        return Text(text)
    if value := read_notation(text):
        return value
    if number := _formatted_number(text):
        return number
    for reader in (_choice, _listing, _equation, _inequality, _matrix, _bracketed, _ratio, _region, _words):
        if value := reader(text):
            return value
    return _quantity(text) or Text(text)


def split(text: str, separator: re.Pattern[str], groups_digits: bool = True) -> tuple[list[str], list[str]]:
    """The parts between the separators that are outside all brackets, and those separators."""
    depth_at = depths(text)
    numbers = [number.span() for number in latex.GROUPED_DIGITS.finditer(text)] if groups_digits else []
    parts = []
    separators = []
    start = 0
    for match in separator.finditer(text):
        is_in_number = any(first < match.start() < end for first, end in numbers)
        if depth_at[match.start()] == 0 and not is_in_number:
            parts.append(trimmed(text[start : match.start()]))
            separators.append(match[0])
            start = match.end()
    return [*parts, trimmed(text[start:])], separators


def _formatted_number(text: str) -> Quantity | None:
    """One number with its unit. A comma in it is no separator, and beside % or a currency it may be a point."""
    amount = split_amount(text)
    is_marked = amount.is_percent or bool(re.search(r"[^\w\s.,~+-]", text))
    number = plain_number(amount.number.replace("- ", "-"), has_decimal_comma=is_marked)
    if number is None:
        return None
    return Quantity(sympy.Rational(number) * amount.scale, number, amount.unit, amount.is_percent)


def _choice(text: str) -> Value | None:
    if option := NAMED_OPTION.fullmatch(text):
        return read(option[1])
    if option := TRAILING_OPTION.fullmatch(text):
        return Choice(option[2], read(option[1]))
    choice = CHOICE.fullmatch(text)
    if not choice:
        return None
    letter = choice[1] or choice[2]
    if not choice[3]:
        return read(letter)
    names_another = ANOTHER_OPTION.search(choice[3].replace(TEXT_MARK, " "))
    return None if names_another else Choice(letter, read(choice[3]))


def _listing(text: str) -> Value | None:
    for separator in (OR, SEMICOLON, COMMA):
        parts, _ = split(text, separator)
        if len(parts) > 1:
            items = [item for part in parts for item in _items(read(part))]
            return Listing(tuple(items), "or" if separator is OR else ",")
    if re.search(r"\\(?:pm|mp)(?![a-z])", text) and not text.startswith(r"\{"):
        upper = text.replace(r"\pm", "+").replace(r"\mp", "-")
        lower = text.replace(r"\pm", "-").replace(r"\mp", "+")
        return Listing((read(upper), read(lower)), ",")
    return None


def _items(value: Value) -> tuple[Value, ...]:
    """The items of a list without braces, or else the value alone."""
    return value.items if isinstance(value, Listing) and value.joint != "set" else (value,)


def _equation(text: str) -> Value | None:
    if approximately := APPROXIMATELY.match(text):
        return read(text[approximately.end() :])
    gloss = GLOSS.fullmatch(text)
    sides = list(gloss.groups()) if gloss else split(text, EQUALS)[0]
    if len(sides) == 1:
        return None
    if VARIABLE.fullmatch(sides[-1]) and _is_constant(read(sides[0])):
        sides.reverse()
    if not _is_name(sides[0]):
        return _chain(sides) or (_quantity(text) if gloss else None) or Text(text)
    value = _chain(sides[1:])
    if value is None:
        return Text(text)
    names = _bracketed(sides[0])
    if isinstance(names, Bracketed) and isinstance(value, Bracketed) and len(names.items) == len(value.items):
        named = map(Named, split(sides[0][1:-1], COMMA)[0], value.items)
        return Listing(tuple(named), ",")
    return Named(sides[0], value)


def _is_name(text: str) -> bool:
    """Whether the left side says what is sought, as `x`, `f(2)`, `a + b` and `area` do, and `2x - 1` does not."""
    without_arguments = re.sub(r"(?<=[A-Za-z])\([^()]*\)|[_^](?:\w|\{[^{}]*\})", "", text)
    has_numbers = bool(re.search(r"\d", without_arguments))
    if has_numbers or COMPARISON.search(without_arguments):
        return False
    return text in ("e", "i") or not _is_constant(read(text))


def _is_constant(value: Value) -> bool:
    return isinstance(value, Quantity) and not value.value.free_symbols and not value.value.has(AppliedUndef)


def _chain(sides: list[str]) -> Value | None:
    """What sides that are said to be equal amount to: a value worked out, or an equation."""
    if len(sides) == 1:
        return read(sides[0])
    # Here 13-16 is a subtraction, and no range.
    quantities = list(filter(None, map(_quantity, sides)))
    if len(quantities) < len(sides):
        has_variables = any(re.search(r"(?<![\\A-Za-z])[A-Za-z](?![A-Za-z])", side) for side in sides[:-1])
        return None if has_variables else read(sides[-1])
    last = quantities[-1]
    constants = [quantity for quantity in quantities if _is_constant(quantity)]
    if len(constants) > 1 and _is_constant(last):
        return Restated(constants[0], last)
    differences = [left.value - right.value for left, right in itertools.pairwise(quantities)]
    if all(sympy.expand(difference.doit()) == 0 for difference in differences):
        return last
    return Relation(tuple(("=", difference) for difference in differences))


def _inequality(text: str) -> Value | None:
    sides, signs = split(text, COMPARISON)
    if not signs:
        return None
    quantities = [_quantity(side) for side in sides]
    terms = [quantity.value for quantity in quantities if quantity]
    if len(terms) < len(sides):
        return Text(text)
    conditions = []
    for sign, (left, right) in zip(signs, itertools.pairwise(terms), strict=True):
        conditions.append((FLIPPED[sign], right, left) if sign in FLIPPED else (sign, left, right))
    unknowns = [index for index, term in enumerate(terms) if term.free_symbols]
    is_solved = len(unknowns) == 1 and terms[unknowns[0]].is_Symbol
    if is_solved and all(left.is_Symbol or right.is_Symbol for _, left, right in conditions):
        numbers = sympy.Intersection(*itertools.starmap(_solutions, conditions))
        return Named(sides[unknowns[0]], Region(numbers)) if not numbers.is_empty else Text(text)
    return Relation(tuple((sign, left - right) for sign, left, right in conditions))


def _solutions(sign: str, left: sympy.Expr, right: sympy.Expr) -> sympy.Set:
    """The numbers that may stand for the one side that is a variable."""
    bound = (right if left.is_Symbol else left).doit()
    if sign == "≠":
        return sympy.S.Reals - sympy.FiniteSet(bound)
    if left.is_Symbol:
        return sympy.Interval(-sympy.oo, bound, right_open=sign == "<")
    return sympy.Interval(bound, sympy.oo, left_open=sign == "<")


def _matrix(text: str) -> Value | None:
    matrix = MATRIX.fullmatch(text)
    if not matrix:
        return None
    rows = [row.split("&") for row in re.split(r"\\\\(?:\[\w+\])?", matrix[2]) if trimmed(row)]
    return Matrix(tuple(tuple(map(read, row)) for row in rows))


def _bracketed(text: str) -> Value | None:
    """A set, a tuple, an interval, or a value in brackets that say nothing."""
    opening = int(text.startswith(r"\{"))
    if text[opening] not in "([{" or closing_index(text, opening) != len(text) - 1:
        return None
    inner = trimmed(text[opening + 1 : -1].removesuffix("\\"))
    builder = SET_BUILDER.fullmatch(inner) if text[opening] == "{" else None
    if builder:
        return read(builder[1])
    if text[opening] == "{" and not inner:
        return Region(sympy.S.EmptySet)
    # (1,234) is a pair, and so is (1,234, 5).
    parts, _ = split(inner, COMMA, groups_digits=bool(re.search(",[ ~]", inner)))
    if text[opening] == "{":
        items = [item for part in parts for item in _items(read(part))]
        return Listing(tuple(items), "set") if opening or len(items) > 1 else items[0]
    if len(parts) > 1:
        return Bracketed(text[0] + text[-1], tuple(map(read, parts)))
    return read(inner) if text[0] + text[-1] in ("()", "[]") else None


def _ratio(text: str) -> Value | None:
    parts, _ = split(text, COLON)
    if len(parts) == 1:
        return None
    terms = [latex.expression(part) for part in parts]
    return Text(text) if None in terms else Ratio(tuple(terms))


def _region(text: str) -> Value | None:
    if text.lower() in REGIONS:
        return Region(REGIONS[text.lower()])
    if not SET_OPERATION.search(text):
        return None
    numbers = latex.parse(text)
    return Region(numbers) if isinstance(numbers, sympy.Set) else Text(text)


def _words(text: str) -> Value | None:
    """Letters whose order matters: words, and names in capitals such as `ABC` and `1AF`."""
    words = re.split("[ ~-]", text.lower())
    if words[0] in NUMBER_WORDS:
        is_compound = len(words) > 1 and NUMBER_WORDS[words[0]] >= 20 and 0 < NUMBER_WORDS.get(words[1], 0) < 10
        count = 1 + is_compound
        number = sum(NUMBER_WORDS[word] for word in words[:count])
        return _formatted_number(" ".join([str(number), *words[count:]])) or Text(text)
    letters = re.sub("[ ~]", "", text)
    if re.fullmatch(r"[A-Z\d]+", letters) and len(re.findall("[A-Z]", letters)) > 1:
        return Text(text)
    if not WORDS.fullmatch(text) or len(letters) == 1:
        return None
    is_algebra = all(len(word) <= 2 and "o" not in word for word in words) and text.isascii()
    is_algebra = is_algebra and (len(letters) <= 2 or "-" in text)
    is_algebra = is_algebra or (letters.islower() and not re.search("[aeiou]", letters) and could_be_product(letters))
    return None if is_algebra else Text(text)


def _quantity(text: str) -> Quantity | None:
    amount = split_amount(text)
    value = latex.expression(amount.number)
    if value is None:
        return None
    if amount.scale != 1:
        value = value * amount.scale
    return Quantity(value, amount.number, amount.unit, amount.is_percent)
