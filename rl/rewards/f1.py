"""The `f1` reward: the F1 of the final text's words against the label's, normalised as in SQuAD."""

import re
import string
import unicodedata
from collections import Counter

from rl.rewards.text import final_text, right_answers
from rl.samples import Sample

ARTICLES = {"a", "an", "the"}
# Thai and Lao, Myanmar, Khmer, kana and Han are written without spaces, so each character counts as a word.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")


def words(text: str) -> list[str]:
    """Articles and punctuation stay where they are all there is, or the label `A` would equal an empty answer."""
    text = unicodedata.normalize("NFKC", text).casefold()
    found = WORD.findall("".join(c for c in text if c not in string.punctuation and unicodedata.category(c)[0] != "P"))
    return [word for word in found if word not in ARTICLES] or found or text.split()


def reward(sample: Sample) -> float:
    given = Counter(words(final_text(sample)))
    rights = [Counter(words(answer)) for answer in right_answers(sample.label)]
    return max(2 * (given & right).total() / (given.total() + right.total()) for right in rights)
