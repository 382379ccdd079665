"""Splits an amount into its number and what surrounds it: a currency, a scale word, a percent sign and a unit."""

import re
from collections import Counter
from dataclasses import dataclass

from lockstep.rl.rewards.math import vocabulary
from lockstep.rl.rewards.math.spelling import TEXT_MARK, trimmed
from lockstep.rl.rewards.math.values import Unit
from lockstep.rl.rewards.numerals import CURRENCY_SIGNS

CURRENCY_CODES = "USD|EUR|GBP|CHF|INR|JPY|CNY|CAD|AUD|PLN|Rs|kr"
LEADING_CURRENCY = re.compile(
    rf"([+-]?)[ ~]*(?:US|R|C|A)?([{CURRENCY_SIGNS}]|(?:{CURRENCY_CODES})(?![a-z]))\.?[ ~]*(?=[-\d.\\])"
)
UNIT_START = re.compile(rf"(?<![^\W\d])(?<!\\)[^\W\d_]|[%°{CURRENCY_SIGNS}]|(?<=\d)[-/](?=[a-z]{{3}})")
UNIT_TOKEN = re.compile(
    rf"(?:mod|modulo)[ ~]\d+|[A-Z]-[a-z]{{3,}}|[a-z]+ grade[a-z]*|[^\W\d_]+(?:'[a-z]+)?"
    rf"|[%°/{CURRENCY_SIGNS}]|\^[ ~]*(?:-?\d|\{{ ?-?\d ?\}})"
)
UNIT_FILLER = re.compile(r"\\cdot|[ ~.()*]|(?<=[a-z])-(?=[a-z]{2})|^-")
PLAIN_NUMBER = re.compile(r"[+-]?[\d.,/ ]*\d(?:[eE][+-]?\d+| ?\\(?:times|cdot) ?10\^\S+)?")
SHORT_WORD = re.compile("of|on|to|is|sq|cu|[A-Z]{2,}s")  # and plurals such as DVDs
CALCULATION = re.compile(r"\bthan\b|\btimes [a-z]$|^to the |\band (?:a|an|one|two|three)\b")
POWERS_BEFORE = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
POWERS_AFTER = {"squared": 2, "cubed": 3}
SCALE_NAMES = "|".join(name for name in vocabulary.SCALES if name.isascii())
ASKS_FOR_SCALE = re.compile(rf"(?i)\bhow many (?:more )?({SCALE_NAMES})s?\b|\b(?:in|number of) ({SCALE_NAMES})s\b")
RATES = {"mph": ("mi", "h"), "kph": ("km", "h"), "mpg": ("mi", "gal")}
TEMPERATURES = {"C": "celsius", "F": "fahrenheit"}


@dataclass(frozen=True)
class Amount:
    number: str  # or any expression
    scale: int = 1
    unit: Unit | None = None
    is_percent: bool = False


def split_amount(text: str) -> Amount:
    """Takes the longest ending that is surely a unit. Whatever may be a variable stays in the number."""
    currency = []
    if leading := LEADING_CURRENCY.match(text):
        currency = [leading[2]]
        text = leading[1] + text[leading.end() :]
    for start in UNIT_START.finditer(text):
        number = text[: start.start()]
        tokens = _tokens(text[start.start() :])
        if currency and tokens and tokens[0].lower() in vocabulary.MONEY_SCALES:
            scale = vocabulary.MONEY_SCALES[tokens[0].lower()]
            return Amount(trimmed(number), scale, _unit(currency))
        if tokens and _may_precede(number, tokens):
            amount = _amount(trimmed(number), currency, tokens)
            if amount:
                return amount
    return Amount(text, unit=_unit(currency) if currency else None)


def without_asked_scale(answer: str, question: str) -> str:
    """The answer without the scale word that the question counts in: to "How many dozen?", `7 dozen` is 7."""
    for asked in ASKS_FOR_SCALE.finditer(question):
        answer = re.sub(rf"(?i)(?<![a-z]){asked[1] or asked[2]}s?\b(?: of\b)?", "", answer)
    return answer


def _tokens(text: str) -> list[str]:
    """The words, signs and powers of a unit. Empty if the text holds anything else, such as another number."""
    text = UNIT_FILLER.sub(" ", text)
    return [] if UNIT_TOKEN.sub("", text).strip() else UNIT_TOKEN.findall(text)


def _may_precede(before: str, tokens: list[str]) -> bool:
    """Whether the tokens are a unit after this text, and not the last factors of an expression."""
    number = trimmed(before).removesuffix("(").rstrip(" ~")
    first = tokens[0]
    if not re.search(r"[\w})\]!]$", number) or number.count("{") != number.count("}"):
        return False
    if first == "°":
        return not any(f"\\{name}" in number for name in vocabulary.FUNCTIONS - {"sqrt"})
    if first == "/":
        return not vocabulary.could_be_product(tokens[1])
    if not first[0].isalpha() or vocabulary.scale(first):
        return True
    is_measure = vocabulary.measure(first) is not None
    if before.endswith(TEXT_MARK):
        return is_measure or len(first) > 1 or not first.isascii()
    if re.fullmatch("[A-Za-z]|mg", first):
        is_apart = before.endswith(" ") or first == "mg" or tokens[1:] in (["/", "s"], ["/", "h"])
        return is_measure and is_apart and bool(PLAIN_NUMBER.fullmatch(number))
    if is_measure:
        return True
    is_word = bool(SHORT_WORD.fullmatch(first)) or not vocabulary.could_be_product(first)
    return is_word and (not before[-1].isalnum() or not first.isascii())


def _amount(number: str, currency: list[str], tokens: list[str]) -> Amount | None:
    scale = 1
    while tokens:
        factor = vocabulary.scale(tokens[0])
        if not factor:
            break
        scale *= factor
        tokens = tokens[1:]
    is_percent = tokens[:1] == ["%"]
    tokens = currency + tokens[is_percent:]
    unit = _unit(tokens)
    if unit is None:
        return None
    return Amount(number.removesuffix("(").rstrip(" ~"), scale, None if unit == Unit() else unit, is_percent)


def _unit(tokens: list[str]) -> Unit | None:
    """None if one of the words changes the value or casts doubt on it."""
    words = [token.lower() for token in tokens]
    if not vocabulary.DOUBTS.isdisjoint(words) or CALCULATION.search(" ".join(words)):
        return None
    powers = Counter[str]()
    nouns = set()
    sign = 1  # -1 after "per"
    power = 1  # of the next measure
    last = None  # the measure that an exponent would raise
    for index, token in enumerate(tokens):
        word = words[index]
        symbol = vocabulary.measure(token)
        following = tokens[index + 1 : index + 2]
        if word in ("/", "per"):
            sign = -1
        elif word in POWERS_BEFORE and following:
            power = POWERS_BEFORE[word]
        elif last and (word in POWERS_AFTER or word.startswith("^")):
            powers[last] *= POWERS_AFTER.get(word) or int(word.strip("^{} "))
        elif last == "°" and token in TEMPERATURES:
            nouns.add(_singular(TEMPERATURES[token]))
        elif word in vocabulary.CLAUSE_WORDS and not _is_clause_word_a_measure(token, following):
            break
        elif symbol in RATES:
            powers[RATES[symbol][0]] += 1
            powers[RATES[symbol][1]] -= 1
        elif symbol:
            is_repeated_currency = symbol in vocabulary.CURRENCIES and symbol in powers
            powers[symbol] += 0 if is_repeated_currency else sign * power
            power = 1
            last = symbol
        elif modulus := re.fullmatch(r"mod\D+(\d+)", word):
            powers[f"mod {modulus[1]}"] = 1
        elif not word[0].isalpha() or vocabulary.changes_value(word) or (len(word) == 1 and word.isascii()):
            return None
        else:
            nouns.add(_singular(word))
    return Unit(frozenset(powers.items()), frozenset(nouns), frozenset(vocabulary.DIRECTIONS.intersection(words)))


def _is_clause_word_a_measure(token: str, following: list[str]) -> bool:
    """Tells inches and amperes from the words "in" and "a"."""
    return token in ("in", "A") and not (following and following[0].isalpha())


def _singular(word: str) -> str:
    """A stem that the singular and the plural share."""
    return re.sub(r"(?:ies|es|s|y|e)$", "", word)
