"""Compares two numbers or expressions, with their units."""

import re

import sympy
from sympy.core.evalf import PrecisionExhausted

from lockstep.rl.rewards.math.values import Quantity, Unit
from lockstep.rl.rewards.math.vocabulary import CURRENCIES

MIN_DECIMALS = 6  # that a decimal needs to stand for the value that it rounds
MIN_DIGITS = 4  # significant ones, likewise
CUT_DIGITS = 10  # of two decimals, one is a rounding of the other only if that has so many
FLOAT_DIGITS = 16  # from so many on, the last digits of a decimal are the noise of a float
FLOAT_NOISE = sympy.Rational(1, 10**15)
DECIMAL = re.compile(r"[+-]?(\d*)(?:\.(\d+))?(?:\.\.\.)?(?: ?(?:\\times|\\cdot|\*) ?10\^\{? ?(-?\d{1,3}) ?\}?)?")
TASKS = (sympy.Sum, sympy.Product, sympy.Integral, sympy.Limit, sympy.Derivative)


def same_quantity(right: Quantity, given: Quantity) -> bool:
    """A unit on one side alone is fine."""
    if right.unit and given.unit and not same_unit(right.unit, given.unit):
        return False
    if right.is_percent == given.is_percent:
        return _same_number(right, given) or _is_unit_as_letter(right, given) or _is_unit_as_letter(given, right)
    percent = right if right.is_percent else given
    other = given if right.is_percent else right
    if other.unit and other.unit.measures:
        return False
    if _same_number(percent, other, sympy.Rational(1, 100)):
        return True
    # The sign may be a unit, as in 10% for 10. But 0.1 is a share, and 0.1% is another.
    return _same_number(percent, other) and not (other.value.is_number and 0 < abs(other.value.doit()) < 1)


def same_unit(right: Unit, given: Unit) -> bool:
    """Whether the measures are the same, and the nouns of one are among the other's. Money may add a "per day"."""
    if right.directions and given.directions and right.directions != given.directions:
        return False
    fewer, more = sorted([right.measures, given.measures], key=len)
    is_money = len(fewer) == 1 and all(symbol in CURRENCIES for symbol, _ in fewer)
    is_rate_of_money = is_money and fewer < more and all(power < 0 for _, power in more - fewer)
    return (fewer == more or is_rate_of_money) and (right.nouns <= given.nouns or given.nouns <= right.nouns)


def same_expression(right: sympy.Expr, given: sympy.Expr) -> bool:
    """Whether two expressions are exactly equal. A sum or an integral that is left to do is not its result."""
    if given.has(*TASKS) and not right.has(*TASKS):
        return False
    right = right.doit()
    given = given.doit()
    if right.has(sympy.nan, sympy.zoo):
        return False
    if right == given:
        return True
    difference = right - given
    if difference.is_Number or difference.has(sympy.nan, sympy.zoo):
        return bool(difference == 0)
    # SymPy is slow to give up on expressions that differ, and one point is enough to show that they do.
    symbols = sorted(difference.free_symbols, key=str)
    point = {symbol: sympy.Rational(7 + 4 * index, 13 + index**2) for index, symbol in enumerate(symbols)}
    try:
        sampled = difference.subs(point).evalf(strict=True)
        if sampled.is_number and sampled.is_finite and sampled != 0:
            return False
    except PrecisionExhausted:
        # The terms cancel to more than 100 digits. With variables, that may be so at this point alone.
        if not symbols:
            return True
    return bool(sympy.simplify(difference) == 0)


def is_rounding(rounded: Quantity, exact: Quantity) -> bool:
    """Whether one constant is another, or that other rounded either way at the last place that it shows."""
    factor = sympy.Integer(100) ** (rounded.is_percent - exact.is_percent)
    if same_expression(rounded.value, exact.value * factor):
        return True
    step = _last_place(rounded)
    return step is not None and bool(abs((exact.value * factor - rounded.value).doit()) < step)


def _same_number(one: Quantity, other: Quantity, factor: sympy.Expr = sympy.S.One) -> bool:
    """Whether `one` times `factor` is `other`, exactly or to the many decimals that one of them shows."""
    value = one.value if factor == 1 else one.value * factor
    if same_expression(value, other.value):
        return True
    tolerance = max(_tolerance(one) * factor, _tolerance(other))
    if not tolerance or value.has(*TASKS) or other.value.has(*TASKS):
        return False
    lengths = [_num_digits(one), _num_digits(other)]
    if all(lengths) and max(lengths) < CUT_DIGITS:
        return False
    distance = abs((value - other.value).doit())
    return bool(distance.is_comparable and distance <= tolerance)


def _tolerance(quantity: Quantity) -> sympy.Expr:
    """How far a long decimal may be from the value that it stands for. Any other number is exact."""
    step = _last_place(quantity)
    num_digits = _num_digits(quantity)
    if step is None or step > sympy.Rational(1, 10**MIN_DECIMALS) or num_digits < MIN_DIGITS:
        return sympy.S.Zero
    return abs(quantity.value.doit()) * FLOAT_NOISE if num_digits >= FLOAT_DIGITS else step / 2


def _num_digits(quantity: Quantity) -> int:
    """The significant digits of a decimal with a point. 0 for anything else."""
    decimal = DECIMAL.fullmatch(quantity.text)
    return len((decimal[1] + decimal[2]).lstrip("0")) if decimal and decimal[2] else 0


def _last_place(quantity: Quantity) -> sympy.Expr | None:
    """The value of a 1 in the last digit of a decimal. None for anything else."""
    decimal = DECIMAL.fullmatch(quantity.text)
    if not decimal:
        return None
    return sympy.Integer(10) ** (int(decimal[3] or 0) - len(decimal[2] or ""))


def _is_unit_as_letter(measured: Quantity, other: Quantity) -> bool:
    """Whether `other` is the same amount with its unit read as a variable, as `5m` is for `5 m`."""
    if not measured.unit or other.unit or not other.value.free_symbols:
        return False
    value = measured.value
    for symbol, power in measured.unit.measures:
        value = value * sympy.Symbol(symbol, real=True) ** power
    return same_expression(value, other.value)
