"""The `f1` reward: the F1 of the final text's words against the label's, normalised as in SQuAD but for numbers."""

import re
import string
import unicodedata
from collections import Counter

from lockstep.rl.rewards.numerals import CURRENCY_SIGNS, MINUS_SIGNS, plain_number
from lockstep.rl.rewards.text import final_text, right_spellings, visible
from lockstep.rl.samples import Sample

ARTICLES = {"a", "an", "the"}
# Thai and Lao, Myanmar, Khmer, kana and Han are written without spaces, so each character counts as a word.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
DASH = re.compile(f"[{MINUS_SIGNS}]")
RAISED = re.compile("(?<=\\d)(?=[⁰¹²³⁴⁵⁶⁷⁸⁹⁻])")
VULGAR_FRACTION = re.compile("(?<=\\d)(?=[¼-¾⅐-⅞])")
MEANINGFUL = re.compile(
    rf"""
      (?<=\d) [^\w\s]+ (?=\d)                       # 3.14, 1/2, 4:30, 10-20, 2^-3
    | (?<![^\W_]) - (?=[{CURRENCY_SIGNS}]?\.?\d)    # -5
    | (?<=\w) \^ (?=\w)                             # x^2
    | (?<=\de) - (?=\d)                             # 1e-5
    | (?<![^\W_]) (?<!\.) \. (?=\d)                 # .5
    | (?<![^\W_]) - (?=[a-z]\b)                     # -x
    | (?<=\b[a-z]) (?:-|\#) (?!\w)                  # the grade A-, C#
    | (?<=[\w+]) \+ | (?<=\s) \+ (?=\s)             # C++, x + y
    | [<>!]?= | (?<![a-z]{{2}}) > | < (?!/|[a-z]{{2}})  # x < 5, but not a tag's brackets
    """,
    re.VERBOSE,
)


def reward(sample: Sample) -> float:
    given = Counter(words(final_text(sample)))
    rights = [Counter(words(answer)) for answer in right_spellings(sample.label)]
    return max(2 * (given & right).total() / (given.total() + right.total()) for right in rights)


def words(text: str) -> list[str]:
    """The words that count. Punctuation stays where it is all there is, or that label would equal an empty answer."""
    text = _folded(text)
    found = [_plain(word) for word in WORD.findall(_without_punctuation(text))]
    # A last word is no article: it is the A of "vitamin A".
    kept = [word for word in found[:-1] if word not in ARTICLES] + found[-1:]
    return kept or text.split()


def _folded(text: str) -> str:
    """The text in one letter case and one Unicode form, in which 2³ is not 23 and 1½ is not 11/2."""
    text = RAISED.sub("^", visible(text))
    text = VULGAR_FRACTION.sub(" ", text)
    text = unicodedata.normalize("NFKC", text).casefold()
    return DASH.sub("-", text).replace("\u2044", "/")


def _without_punctuation(text: str) -> str:
    kept = {index for match in MEANINGFUL.finditer(text) for index in range(*match.span())}
    return "".join(char for index, char in enumerate(text) if index in kept or not _is_punctuation(char))


def _is_punctuation(char: str) -> bool:
    return char in string.punctuation or unicodedata.category(char).startswith("P")


def _plain(word: str) -> str:
    return plain_number(word) or word
