"""Rewrites the many ways to type an answer into one plain LaTeX, without changing what it means."""

import itertools
import re
import unicodedata

from lockstep.rl.rewards.math.vocabulary import FUNCTIONS, GREEK
from lockstep.rl.rewards.numerals import MINUS_SIGNS

TEXT_MARK = "~"  # stands where a \text{} began, which tells the unit of `\frac12\text{ m}` from a variable

SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ]+")
SUBSCRIPTS = re.compile("[₀-₉]+")
VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
SYMBOLS = str.maketrans(
    dict.fromkeys(MINUS_SIGNS, "-")
    | {
        "\u00d7": r"\times ",
        "·": r"\cdot ",
        "⋅": r"\cdot ",
        "\u2217": "*",
        "÷": "/",
        "\u2044": "/",
        "\u2236": ":",
        "±": r"\pm ",
        "∓": r"\mp ",
        "√": r"\sqrt ",
        "∛": r"\sqrt[3] ",
        "π": r"\pi ",
        "∞": r"\infty ",
        "∈": r"\in ",
        "\u222a": r"\cup ",
        "∩": r"\cap ",
        "∅": r"\emptyset ",
        "\u211d": r"\mathbb{R}",
        "\u2124": r"\mathbb{Z}",
        "∠": r"\angle ",
        "⟨": "(",
        "⟩": ")",
        "º": "°",
        "、": ",",
        "。": ".",
        "\u2019": "'",
        "“": '"',
        "”": '"',
    }
)
STYLE = re.compile(r"\\(?:boxed|fbox|mathbf|boldsymbol|bm|underline|(?:text)?color\{\w+\})\s*(?=\{)")
TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|it|sf)|mbox|emph|operatorname)\s*(?=\{)")
ARGUMENT = re.compile(r"(\\sqrt(?:\[\w+\])?|\^)\s*(?=\()")
SPACED_DIGITS = re.compile(
    r"(?<![\d.^_/])(?<!frac)(?<!frac )([1-9]\d{0,2}(?:[ ']\d{3})+)(?![\d/])(?:,(\d+)(?![\d,]| \d))?"
)

type Rules = list[tuple[str, str]]  # patterns and their replacements, applied in order

LAYOUT: Rules = [
    (r"(?<!\\)\\\\(?=(?:d?frac|sqrt|pi|text|left|right|cdot|times|infty|circ))", r"\\"),  # escaped twice
    (r"(?<=[\w)])\*\*(?=[\w(]|-\d)|(?<=[\w)]) \*\* (?=[\w(])", "^"),
    (r"\*\*|[`\"✅✔✓\U0001f300-\U0001faff\ufe0f]", ""),
    (r"^([*_]+)(\S.*?)\1(?=\.?$)", r"\2"),
    (r"(?<!\\)\\[()\[\]]|\$\$", " "),
    (r"(?<!\\)\$((?:[^$\\]|\\.)+)\$(?!\d)", r" \1 "),  # a pair of dollar signs is not money
    (r"\\([$%])", r"\1"),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle|rm|bf)(?![A-Za-z])\.?", ""),
    (r"\\(?:begin|end)\{(?:align|equation|gather)(?:ed|\*)?\}|&(?==)", " "),
    (r",\s*\\!\s*", ","),
    (r"(?<![\d.,])(\d+)\{,\}(\d{1,2}|\d{4,})(?!\d|\{,\})", r"\1.\2"),
    (r"\{\s*,\s*\}", ","),
    (r"\\!", ""),
    (r"(?<!\\)\\[,;: ]|~|\\thinspace", " "),
    (r"\\q?quad", "  "),
]
COMMANDS: Rules = [
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"\\leq?(?:slant)?(?![a-z])|<=|⩽", "≤"),
    (r"\\geq?(?:slant)?(?![a-z])|>=|⩾", "≥"),
    (r"\\neq?(?![a-z])|(?<![\d)])!=", "≠"),
    (r"\\lt(?![a-z])", "<"),
    (r"\\gt(?![a-z])", ">"),
    (r"\\(?:approx|simeq)(?![a-z])", "≈"),
    (r"\\equiv(?![a-z])", "="),
    (r"\\in(?![a-z])", "∈"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\lbrace", r"\\{"),
    (r"\\rbrace", r"\\}"),
    (r"\\[lr]?vert|\\mid", "|"),
    (r"\\varnothing", r"\\emptyset"),
    (r"\\backslash", r"\\setminus"),
    (r"\\lor(?![a-z])", " or "),
    (r"\\land(?![a-z])", " and "),
    (r"\\[lc]?dots", "..."),
    (r"\^[\s~]*\{[\s~]*(?:\\circ|°)\s*\}|\^\s*(?:\\circ|°)|\\(?:text)?degree", "°"),
    (r"\\log_(?:e|\{e\})", r"\\ln "),
    (r"\\euro", "€"),
    (r"\\pounds", "£"),
    (r"\\mu[\s~]*(?=m\b)|(?<=\d )\\mu\s*~\s*", "μ"),
    (r"(?<=\d)\s*\\frac\{(~[^{}]+)\}\{~([^{}]+)\}", r"\1/\2"),  # a unit
    (r"(?<=~)\\Omega|(?<=\d )\\Omega", "Ω"),
    (r"\\pmod\s*\{?\s*(\d+)\}?|\([\s~]*(?:\\b?)?mod[\s~]*(\d+)\s*\)", r" mod \1\2"),
]
PLAIN_TEXT: Rules = [
    (r"(?i)^[\s~]*(?:the )?(?:final )?answer(?: is:?|:)", ""),
    (r"(?<=\d)[\s~]*(?:\^[\s~]*\{?[\s~]*(?:st|nd|rd|th)\b\s*\}?|(?<=[\d~])(?:st|nd|rd|th)\b)", " "),
    (r"(?i)(?<=\d)[\s~]*([ap])\.?\s?m\b\.?", r" \1m"),
    (r"(?i)[\s~]*(?<![a-z])(?:per ?cent(?:age(?: points?)?)?|pct)\b", "%"),
    (r"(?i)(?<![\\a-z])(?:infinity|inf|oo)(?![a-z])", r"\\infty "),
    (rf"(?<![\\A-Za-z])({'|'.join(sorted(GREEK))})(?![A-Za-z])", r"\\\1 "),
    (rf"(?<![\\A-Za-z])({'|'.join(sorted(FUNCTIONS))})(?![A-Za-z])(?=[\s~]*[\w(^{{\\])", r"\\\1"),
    (r"(?i)\b(?:negative|minus)\b(?=[\s~]*[\d\\$])", "-"),
    (r"(?<=\d) [xX] (?=\d)|(?<=\d)[xX](?=10\^)", r" \\times "),
    (r"(?<=[\])])\s*U\s*(?=[\[(])", r" \\cup "),
    (r"\\sqrt(\[\w+\])?\s*(\d+(?:\.\d+)?|\\pi|[A-Za-z])", r"\\sqrt\1{\2}"),
    (r"\^\s*(-\s*(?:\d+|[A-Za-z]))", r"^{\1}"),
]


def respell(text: str) -> str:
    """The answer in plain LaTeX: without math delimiters, styles or Unicode's forms, and with `TEXT_MARK`s."""
    text = _without_unicode(text)
    text = _apply(LAYOUT, text)
    text = _rewrap(STYLE, text, " ", " ")
    text = _rewrap(TEXT, text, TEXT_MARK, " ")
    text = _apply(COMMANDS, text)
    text = _apply(PLAIN_TEXT, text)
    text = _rewrap(ARGUMENT, text, r"\1{", "}")
    text = SPACED_DIGITS.sub(_joined_digits, text)
    text = re.sub(r"[\s~]+", lambda space: TEXT_MARK if TEXT_MARK in space[0] else " ", text)
    return trimmed(re.sub(r"(?<!\.)(?:[.,;](?:[ ~]|$))+$", "", text))


def trimmed(text: str) -> str:
    return text.strip(f" {TEXT_MARK}")


def depths(text: str) -> list[int]:
    """How many brackets are open after each character."""
    return list(itertools.accumulate((char in "([{") - (char in ")]}") for char in text))


def closing_index(text: str, opening: int) -> int | None:
    """Where the bracket at `opening` closes. Braces pair only with braces, and `(` also with `]`, as in an interval."""
    is_brace = text[opening] == "{"
    opens = "{" if is_brace else "(["
    closes = "}" if is_brace else ")]"
    depth = 0
    for index in range(opening, len(text)):
        depth += (text[index] in opens) - (text[index] in closes)
        if depth == 0:
            return index
    return None


def _apply(rules: Rules, text: str) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _rewrap(command: re.Pattern[str], text: str, before: str, after: str) -> str:
    """Replaces each `command` and the brackets of its argument with `before` and `after`."""
    position = 0
    while match := command.search(text, position):
        end = closing_index(text, match.end())
        if end is None:
            break
        argument = text[match.end() + 1 : end]
        text = text[: match.start()] + match.expand(before) + argument + after + text[end + 1 :]
        position = match.start()
    return text


def _without_unicode(text: str) -> str:
    """NFKC alone would turn 2³ into 23, and 1½ into 11/2."""
    text = SUPERSCRIPTS.sub(r"^{\g<0>}", text)
    text = SUBSCRIPTS.sub(r"_{\g<0>}", text)
    text = VULGAR_FRACTION.sub(_as_frac, text)
    text = text.translate(SYMBOLS)
    return unicodedata.normalize("NFKC", text).translate(SYMBOLS)


def _joined_digits(number: re.Match[str]) -> str:
    """Where spaces group the digits, a comma after them is a decimal mark."""
    whole = re.sub(r"\D", "", number[1])
    return f"{whole}.{number[2]}" if number[2] else whole


def _as_frac(fraction: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", fraction[0]).split("\u2044")
    return rf"\frac{{{numerator}}}{{{denominator}}}"
