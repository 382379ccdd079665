"""Turns one LaTeX expression into SymPy, by math-verify's parser, exactly and without passing over any part of it."""

import functools
import re
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig, normalize_latex

from lockstep.rl.rewards.math.spelling import TEXT_MARK, depths
from lockstep.rl.rewards.math.vocabulary import could_be_product
from lockstep.rl.rewards.numerals import plain_number

MAX_LENGTH = 1000  # a longer answer is compared as text
MAX_DEPTH = 12  # of brackets. The parser takes seconds on more.
BRACES = NormalizationConfig(basic_latex=False, malformed_operators=True, boxed="none")  # as in \frac12
GROUPED_DIGITS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\d)")
MIXED_NUMBER = re.compile(r"(?<![\w.^_})])(\d+)(?: ?\\frac\{(\d+)\}\{(\d+)\}| (\d+)/(\d+))(?![\d.^])")
REPEATING = re.compile(r"(\d*)\.(\d*?)(?:\\(?:overline|bar|dot) ?\{?(\d+)\}?|(\d+?)\4{2,}\.\.\.)")
LONG_RUN = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{4,}")
# The parser would drop a base, a prime, a transpose and a second exponent's place, read 5!! as (5!)!,
# and let the factors of a cross product change places.
MISREAD = re.compile(r"(?<![\w}])\d+ ?_|'|\^ ?\{?T\b|\| ?[_^]|!!|\^\w+\^|\$|\\times ?\\vec")


class _Converter(_Latex2Sympy):
    """The library's converter, but that decimals are exact and factors side by side are always multiplied."""

    def parse_number(self, text: str) -> sympy.Expr:
        mantissa, _, exponent = text.lower().partition("e")
        return sympy.Rational(mantissa) * sympy.Integer(10) ** int(exponent or 0)

    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> Any:
        """The library adds whole numbers and fractions that stand side by side, so that 2(3) is 5."""
        if any(re.fullmatch(r"[\d.]+", factor.getText()) for factor in arr[i + 1 :]):
            raise ValueError("a number after another factor, as in 3 R 2, is no product")
        factors = [self.convert_postfix(factor) for factor in arr[i:]]
        if len(factors) > 1 and all(isinstance(factor, sympy.Expr) for factor in factors):
            return functools.reduce(self.mul_flat, factors)
        return factors[0] if len(factors) == 1 else super().convert_postfix_list(arr, i)


@functools.lru_cache(maxsize=1024)
def parse(latex: str) -> sympy.Basic | None:
    """An expression or a set, in which `i` is imaginary. None if the text is neither, or holds a word."""
    latex = latex.replace(TEXT_MARK, " ").strip()
    if max(depths(latex), default=0) > MAX_DEPTH:
        return None
    if number := plain_number(latex):
        return sympy.Rational(number)
    if MISREAD.search(latex) or not all(map(could_be_product, LONG_RUN.findall(latex))):
        return None
    converter = _Converter(is_real=True, convert_degrees=True, config=ConversionConfig(lowercase_symbols=False))
    try:
        parsed = converter.parse(_explicit(latex))
    except Exception:  # The parser raises this very class. A timeout is a BaseException, so it passes.
        return None
    if not isinstance(parsed, sympy.Expr | sympy.Set) or parsed.is_Matrix:
        return None
    imaginary = {symbol: sympy.I for symbol in parsed.free_symbols if str(symbol) == "i"}
    roots = {
        power: sympy.real_root(power.base, power.exp.q) for power in parsed.atoms(sympy.Pow) if _is_odd_root(power)
    }
    return parsed.xreplace(imaginary | roots)


def expression(latex: str) -> sympy.Expr | None:
    parsed = parse(latex)
    return parsed if isinstance(parsed, sympy.Expr) else None


def _is_odd_root(power: sympy.Pow) -> bool:
    """Whether it is an odd root of a negative number, which SymPy takes to be complex."""
    is_root = power.exp.is_Rational and power.exp.p == 1 and power.exp.q % 2 == 1
    return bool(is_root and power.base.is_Rational and power.base < 0)


def _explicit(latex: str) -> str:
    """Writes out grouped digits, mixed numbers, repeating decimals and degrees as the parser needs them."""
    if not re.search(r"\\(?:cup|cap|setminus|gcd|lcm|max|min)", latex):
        latex = GROUPED_DIGITS.sub(lambda digits: digits[0].replace(",", ""), latex)
    latex = REPEATING.sub(_repeating_as_fraction, latex)
    latex = re.sub(r"(?<=\.\d)(\d*)\.\.\.", r"\1", latex)
    latex = normalize_latex(latex, BRACES)
    latex = MIXED_NUMBER.sub(_mixed_as_sum, latex)
    latex = re.sub(r"([\d.]+) ?%", r"(\1/100)", latex)
    return latex.replace("°", r"^\circ ")


def _repeating_as_fraction(decimal: re.Match[str]) -> str:
    period = decimal[3] or decimal[4]
    head = decimal[1] + decimal[2]
    numerator = int(head + period) - int(head or 0)
    denominator = (10 ** len(period) - 1) * 10 ** len(decimal[2])
    return f"({numerator}/{denominator})"


def _mixed_as_sum(mixed: re.Match[str]) -> str:
    numerator = mixed[2] or mixed[4]
    denominator = mixed[3] or mixed[5]
    operator = "+" if int(numerator) < int(denominator) else r"\cdot "
    return rf"({mixed[1]}{operator}\frac{{{numerator}}}{{{denominator}}})"
