"""The kinds of value that an answer can be."""

from dataclasses import dataclass

import sympy


@dataclass(frozen=True)
class Unit:
    """What a number counts. `5 red apples per day` has the measures {(day, -1)} and the nouns {red, apple}."""

    measures: frozenset[tuple[str, int]] = frozenset()  # each with its power
    nouns: frozenset[str] = frozenset()
    directions: frozenset[str] = frozenset()  # as in `5 km to the left`


@dataclass(frozen=True)
class Quantity:
    """A number or an expression."""

    value: sympy.Expr  # exact: 0.1 is 1/10
    text: str  # without the unit
    unit: Unit | None = None
    is_percent: bool = False  # 10% has the value 10


@dataclass(frozen=True)
class Text:
    """Words, or anything that could not be read as another kind."""

    text: str


@dataclass(frozen=True)
class Choice:
    """An option with its content, as in `(C) 12`."""

    letter: str
    content: "Value"


@dataclass(frozen=True)
class Numeral:
    """Digits in a named base."""

    digits: str
    base: int


@dataclass(frozen=True)
class Date:
    year: int | None
    month: int
    day: int


@dataclass(frozen=True)
class Time:
    """A time of day or a duration. Without `half`, it may also be a ratio."""

    fields: tuple[int, ...]  # from the hours on
    half: str | None  # am or pm


@dataclass(frozen=True)
class Ratio:
    terms: tuple[sympy.Expr, ...]


@dataclass(frozen=True)
class Listing:
    """Several answers in any order, such as the roots of an equation."""

    items: tuple["Value", ...]
    joint: str  # "or", "," or, for a set in braces, "set"


@dataclass(frozen=True)
class Bracketed:
    """A tuple or an interval: `(1, 2)` may be either."""

    brackets: str  # the opening one and the closing one
    items: tuple["Value", ...]


@dataclass(frozen=True)
class Matrix:
    rows: tuple[tuple["Value", ...], ...]


@dataclass(frozen=True)
class Region:
    """A set of numbers, such as a union of intervals."""

    numbers: sympy.Set


@dataclass(frozen=True)
class Named:
    """A value with its name in front: `x = 5`, `f(2) = 3`, or `x > 5` as the name of a region."""

    name: str
    value: "Value"


@dataclass(frozen=True)
class Restated:
    """One value in two forms, as in `1/3 ≈ 0.33`."""

    first: Quantity
    last: Quantity


@dataclass(frozen=True)
class Relation:
    """Equations or inequalities that hold together. Each compares an expression with 0 by =, ≠, < or ≤."""

    conditions: tuple[tuple[str, sympy.Expr], ...]


type Value = (
    Quantity
    | Text
    | Choice
    | Numeral
    | Date
    | Time
    | Ratio
    | Listing
    | Bracketed
    | Matrix
    | Region
    | Named
    | Restated
    | Relation
)
