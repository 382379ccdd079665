"""Finds a value in sentences: all of it, and only if the sentence does not hedge or deny it."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from lockstep.rl.rewards.math import vocabulary

MAX_SENTENCE = 1500  # characters
MAX_ENDING = 3000  # characters at the end of a response in which an unmarked value counts
CJK = "\u3000-\u30ff\u3400-\u9fff\uff01\uff0c\uff1a\uff1b\uff1f"
DISPLAY = r"""
      \$\$ .{1,2000}? \$\$ | \\\[ .{1,2000}? \\\]
    | \\begin\{(?P<environment>\w+\*?)\} .{1,2000}? \\end\{(?P=environment)\}
"""
INLINE = r"""
      \\\( [^\n]{1,1000}? \\\) | \\text\w*\{[^{}]*\}
    | (?<![\\\d]) \$ (?![\d,.]+[ ][a-z]{2,}\b) (?:[^$\\\n]|\\.){1,1000}? \$ (?!\d)
"""
TOKEN = re.compile(rf"\n | [{CJK}] | {DISPLAY} | (?: {INLINE} | [^\s{CJK}] )+", re.VERBOSE | re.DOTALL)
FULL_STOP = re.compile(r"(?:[.?]|[a-z]!)(?:\*\*|\s*(?:\$\$?|\\[)\]]|\\end\{\S+))?$")
ABBREVIATION = re.compile(r"(?i)(?:sq|cu|approx|rs|[ap]\.m|jan|feb|mar|apr|aug|sept?|oct|nov|dec)\.|.*\.\.\.")
TITLES = ("Mr.", "Mrs.", "Ms.", "Dr.")
OPTION = re.compile(r"\**\(?[A-J]\)?\.")  # at the start of a sentence, as in "B. Paris"
LINKS = {"or", "and", "to", "times", "by", "of", "或", "和", "、"}  # between two values, they make one answer of both
SHORT_WORDS = set("es no do go up us my me ok oh hi mr mrs dr why try dry fly fry buy shy sky gym".split())
# After an answer, each of these opens a remark on it, whose numbers are no further answers.
REMARKS = set("because since as which so where when given for i.e see using not".split())
PREPOSITIONS = {"after", "before", "from", "in", "on", "at"}  # each opens a remark too, but only after a noun
DASH = re.compile(rf" [-\u2013\u2014] (?=(?:{'|'.join(sorted(REMARKS))}) )")
ALTERNATIVES = {"or", "alternatively", "either", "maybe", "perhaps", "possibly", "或"}
DENIAL = re.compile(
    r"(?i)(?:(?:\bnot|n't|\bnever|\bcannot|\bnor)(?: be| equal| to| exactly| just)*"
    r"|\b(?:than|twice|double|triple|half|over|under|below|above|except|不 是)"
    r"|\b(?:root|half|power|square|cube|third|quarter|out|factorial|reciprocal|log|multiple) of)$"
)
DOUBT = re.compile(
    r"^(?:or\b|(?:is|was) (?:not|wrong|incorrect)|isn't|not sure|and a (?:half|third|quarter))"
    r"|\b(?:maybe|perhaps|possibly) \W*\d"
)
BOLD = re.compile(r"(?<![\w)])\*\*([^*\n]+)\*\*")
PARENTHESIS = re.compile(r"(?<=\s)\((?!or |maybe |mod |base )[^()]*?(?<![\\a-z])[a-z]{3,}[ ,][^()]*\)")
PRECISION = re.compile(r" (?:rounded |correct )?to \w+ (?:decimals?(?: places?)?|significant \w+|d\.?p|s\.?f)\b")


class Kind(Enum):
    VALUE = auto()  # has a digit, a formula or a constant
    SIGN = auto()  # an operator, a variable, or a word that works on a value
    UNIT = auto()
    LINK = auto()
    WORD = auto()


@dataclass(frozen=True)
class Token:
    text: str

    @property
    def word(self) -> str:
        return self.text.strip("*_`\"'.,;:!?()").lower()

    @property
    def ends_clause(self) -> bool:
        return self.text.rstrip("*").endswith((",", ";", ":"))

    @property
    def kind(self) -> Kind:
        word = self.word
        if re.search(r"[\d\\$π∞√¼-¾]", self.text) or word in ("pi", "infinity"):
            return Kind.VALUE
        if word in LINKS:
            return Kind.LINK
        is_month = vocabulary.month(word) and self.text[0].isupper()
        if vocabulary.changes_value(word.replace(".", "")) or is_month:
            return Kind.SIGN
        if re.search(f"[{CJK}]", word) or self.text in ("a", "I"):
            return Kind.WORD
        if len(word) == 1 or not re.fullmatch(r"[^\W\d]+(?:['\u2019.-][^\W\d]{2,}|['\u2019.]\w)*", word):
            return Kind.SIGN
        if vocabulary.measure(word) and word != "in":
            return Kind.UNIT
        is_english = word in vocabulary.CLAUSE_WORDS or word in SHORT_WORDS
        return Kind.SIGN if vocabulary.could_be_product(word) and not is_english else Kind.WORD


type Sentence = list[Token]


def sentences(text: str) -> list[Sentence]:
    """Splits at line ends and full stops, but never inside a formula."""
    found: list[Sentence] = [[]]
    for match in TOKEN.finditer(text):
        token = match[0]
        if token not in "\n。":
            found[-1].append(Token(token))
        is_option = len(found[-1]) == 1 and OPTION.fullmatch(token)
        goes_on = is_option or token in TITLES or ABBREVIATION.fullmatch(token)
        if token in "\n。" or (FULL_STOP.search(token) and not goes_on):
            found.append([])
    return [sentence for sentence in found if any(token.word.strip("#-=>") for token in sentence)]


def joined(tokens: Sentence) -> str:
    return " ".join(token.text for token in tokens)


def has_value(sentence: Sentence) -> bool:
    return any(token.kind is Kind.VALUE for token in sentence)


def starts_with_value(sentence: Sentence) -> bool:
    """Whether it opens with a number, a formula or a letter, and not with a word."""
    if len(sentence) > 1 and sentence[0].text == "A" and sentence[1].kind is Kind.WORD:
        return sentence[1].word in {"is", *REMARKS}
    return bool(sentence) and sentence[0].kind in (Kind.VALUE, Kind.SIGN)


def final_value(text: str) -> list[str]:
    """The wordings of the last value near the text's end. Empty if it is hedged, or there is none."""
    if len(text) > MAX_ENDING:
        text = text[-MAX_ENDING:].partition(" ")[2]
    valued = [sentence for sentence in sentences(text) if has_value(sentence)]
    if not valued:
        return []
    if len(valued) > 1 and valued[-1][0].word in ("or", "maybe", "perhaps"):
        return []
    return last_value(valued[-1])


def last_value(sentence: Sentence) -> list[str]:
    """The wordings of a sentence's last value, or of the one that it prints in bold."""
    tokens = _without_asides(sentence)
    text = joined(tokens)
    values = [index for index, token in enumerate(tokens) if token.kind is Kind.VALUE]
    if not values:
        return []
    bold = [match for match in BOLD.finditer(text) if re.search(r"\d", match[1])]
    index = values[-1]
    if len(bold) == 1:
        num_before = len(TOKEN.findall(text[: bold[0].end()]))
        index = max((value for value in values if value < num_before), default=index)
    start = _start(tokens, index)
    end = _end(tokens, index)
    others = [value for value in values if not start <= value < end]
    previous = max((value for value in others if value < start), default=0)
    is_hedged = bool(others) and any(token.word in ALTERNATIVES for token in tokens[previous:start] + tokens[end:])
    if is_hedged or DENIAL.search(joined(tokens[:start])) or _is_doubted(tokens[end:]):
        return []
    run = joined(tokens[start:end])
    return [*_result(run), run]


def leading_value(sentence: Sentence) -> list[str]:
    """The value that a sentence opens with, unless another stands beside it before a remark begins."""
    tokens = _without_asides(sentence)
    end = _end(tokens, 0)
    rest = tokens[end:]
    openers = REMARKS | PREPOSITIONS if _is_noun(tokens[end - 1]) else REMARKS
    remark = next((index for index, token in enumerate(rest) if token.word in openers), len(rest))
    ends_on_variable = [token.word for token in rest] == ["a"]
    if has_value(rest[:remark]) or _is_doubted(rest) or ends_on_variable:
        return []
    return [joined(tokens[:end])]


def _without_asides(sentence: Sentence) -> Sentence:
    """The sentence without what it says in parentheses or about rounding. A dash before a remark is a comma."""
    text = PARENTHESIS.sub("", joined(sentence))
    text = PRECISION.sub("", text)
    text = DASH.sub(", ", text)
    return [Token(match[0]) for match in TOKEN.finditer(text)]


def _start(tokens: Sentence, index: int) -> int:
    """Where the answer that includes the token at `index` begins."""
    start = index
    for position in reversed(range(index)):
        token = tokens[position]
        is_listed = token.kind is Kind.VALUE and token.text.rstrip("*").endswith((",", ";"))
        is_bullet = position == 0 and token.text.strip("#") in ("", "-", "*", "•", ">")
        if token.kind is Kind.WORD or is_bullet or (token.ends_clause and not is_listed):
            break
        # These words work on a value only if they come after one.
        is_infix = token.word in vocabulary.OPERATIONS - {"minus", "negative"}
        if token.kind in (Kind.VALUE, Kind.SIGN) and not is_infix:
            start = position
    return start


def _end(tokens: Sentence, index: int) -> int:
    """Where that answer ends, with the words that say what it counts and in which direction."""
    end = index + 1
    for position in range(index + 1, len(tokens)):
        token = tokens[position]
        is_letter = len(token.word) == 1 and token.kind is Kind.SIGN
        goes_on = is_letter or token.kind in (Kind.VALUE, Kind.LINK)
        if token.kind is Kind.WORD or (tokens[position - 1].ends_clause and not goes_on):
            break
        if token.kind is not Kind.LINK:
            end = position + 1
    while end < len(tokens) and _is_noun(tokens[end]) and not tokens[end - 1].ends_clause:
        end += 1
    rest = [token.word for token in tokens[end:] if token.word not in ("to", "the")]
    ends_on_direction = len(rest) == 1 and rest[0] in vocabulary.DIRECTIONS and _is_noun(tokens[end - 1])
    return len(tokens) if ends_on_direction and not tokens[end - 1].ends_clause else end


def _is_noun(token: Token) -> bool:
    return token.kind in (Kind.WORD, Kind.UNIT) and token.word.isalpha() and token.word not in vocabulary.CLAUSE_WORDS


def _is_doubted(rest: Sentence) -> bool:
    """Whether the words after a value take it back or change it."""
    words = " ".join(token.word for token in rest)
    return bool(DOUBT.search(words))


def _result(run: str) -> list[str]:
    """What follows the last `=` of a calculation, whose start may be in words, as in "20% of the 50 = 10"."""
    working, equals, result = run.rpartition("=")
    names = re.findall(r"(\w+) ?&?=", run)
    is_listing = re.search(r"\bor\b", working) or (re.search(r", |\band\b", working) and len(set(names)) < len(names))
    is_equation = "=" not in working and re.search(r"\d[a-z]\b|[a-z]\^", working)
    if not equals or is_listing or is_equation or working.endswith(("<", ">", "!")):
        return []
    return [result.replace("$", " ")]
