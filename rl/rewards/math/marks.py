"""Finds the answer that a response ends on: in a box, in tags, after "Answer:" or `####`, or else its last value."""

import re
from dataclasses import dataclass

from lockstep.rl.rewards.math import prose
from lockstep.rl.rewards.math.spelling import closing_index

BOX = re.compile(r"\\(?:boxed|fbox)(?![a-z])\s*")
TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)(?:</answer>|\Z)", re.DOTALL | re.IGNORECASE)
PHRASE = re.compile(
    r"""
      (?P<heading> \banswers?\b [*_]* (?:(?:[ ]?[:=\uff1a] | [ ][-\u2013\u2014](?=[ ])) [*_]*
                 (?:[ ]?\})? | \}:? | (?=[ ]*\n)) | 答案[ ]?[:\uff1a] )
    | \b(?:answers? | correct[ ](?:option|choice))
      (?:[ ](?:to|for)(?:[ ][\w']+){1,4})? (?:,?[ ](?:therefore|thus|then),?)?
      [ ](?:is|are|(?:would|should|must|will)[ ]be)\b [*_]* [ ]?:?
    | "answer"[ ]?: (?=[ ]?(?P<json> "(?:[^"\\\n]|\\.)*" | -?[\d.]+ ))
    | 答案[是为] [:\uff1a]?
    | (?<!\#) \#{4} (?!\#) (?=[ ]*[^\s#][^\n]*(?:\n\D*)?\Z)
    """,
    re.VERBOSE | re.IGNORECASE,
)
FILLER = re.compile(r"(?i)(?:[\s,:]|\*\*(?=\s)|(?:therefore|thus|then|simply|just|indeed|clearly|option|choice)\b)*")
ESTIMATE = re.compile(r"(?i)(?:about|approximately|roughly|around)\b\s*")
BOUND = re.compile(r"(?i)at (?:least|most)\b")
REASON = re.compile(r",? (?:because|since) ")
DIGIT = re.compile(r"\d")
DECIMAL_COMMA = re.compile(r"^(-?\d+),(\d\d?\.?(?: \D*)?)$")
OPTION = re.compile(r"\(?[A-J](?:$|[).:,]| or | and )")
WORDS = re.compile(r"(?:[^\W\d_]{2,}[ .]*)++")
FIRST_STEP = re.compile(r" *\n\s*1\. +\S")
OTHER_TAG = re.compile(r"</?[A-Za-z_]{4,}>")
BULLETS = re.compile(r"(?:[ \t]*[-*•] +[^\n]+\n*)+")
# What may stand between two boxes that are one answer, such as two roots, or two guesses.
LAYOUT = re.compile(r"\\(?:text\w*|q?quad|[,;! ()\[\]])|[${}*]")
CONCLUSION = re.compile(r"(?i)\b(?:so|therefore|thus|hence|then|wait|no|not|actually|answer|giv\w+|means?)\b")
RETRACTION = re.compile(
    r"(?i)(?:\b(?:wait,? no|no,? wait|correction|i meant?)|(?:^ ?|\W |\n|\b(?:but|is|it's|it) )actually"
    r"|\b(?:that|this|it|which|i|answer)(?: is|'s| was) (?:wrong|incorrect))\b"
)
# Before "answer", each of these shows that the sentence is about another question, or about another form of the answer.
ASIDE = re.compile(
    r"""
      \b(?:check|verify|confirm|test)(?:ing)? [ ](?:the|our|my|this|that) [ ](?:final[ ])? $
    | \b(?:other|wrong|incorrect)[ ] $
    | \b(?:if|without|rounded) \b[^.]* $
    | (?:^|\.[ ]) (?:as[ ]a[ ](?!result)\w+|in[ ](?!other)\w+s) ,[ ]the[ ] $
    """,
    re.VERBOSE | re.IGNORECASE,
)
SECOND_THOUGHT = re.compile(r"(?i)\b(?:wait|no|oops|sorry|actually|however|but|mistake|wrong|incorrect|correction)\b")
SECOND_GUESS = re.compile(
    r"(?i)[\s$.,*(]*+(?:\\[)\]])?[\s.,(]*+(?:or|maybe|perhaps|alternatively)\b"
    r"(?:[ ,]+(?:maybe|perhaps|possibly|else|it|is|it's|could|might|be))*[\s$*]*(?:\\\()?"
    r"(-?[\d.,/]*\d(?:\\?%)?)(?:\\\))?[$*)]*(?=[.,?]?\s*(?:\n|\Z)|[.,] )"
)
NEXT_NUMBER = re.compile(r" *\n *(-?[\d.,/]*\d) *(?:\n|\Z)")  # alone on the next line
MAX_GAP = 70  # characters between two boxes that are one answer
MAX_PHRASES = 20  # to look back through
MAX_BARE_WORDS = 12  # in a response that is nothing but its answer
MAX_WORDS = 4  # in an answer that has no number


@dataclass(frozen=True)
class Mark:
    """A place where the response says what its answer is."""

    start: int
    end: int
    wordings: list[str]  # of one answer, such as with and without the sentence around it. Empty if it is hedged.


def final_answer(text: str) -> list[str]:
    """The wordings of the one answer that the response ends on. Empty if it has none, or will not commit to one."""
    enclosed = _last_enclosed(text)
    stated = _last_stated(text, enclosed)
    mark = stated or enclosed
    if mark is None:
        return _with_decimal_points(_unmarked(OTHER_TAG.sub("\n", text)))
    rest = text[mark.end :]
    guess = SECOND_GUESS.match(rest)
    if stated and not guess:
        guess = NEXT_NUMBER.match(rest)
    if guess:
        return [joined for wording in mark.wordings for joined in _with_guess(wording, guess[1])]
    retraction = RETRACTION.search(rest) if stated else None
    if retraction and DIGIT.search(rest, retraction.end()):
        return prose.final_value(rest[retraction.end() :])
    if not stated:
        return mark.wordings
    if enclosed and _rewords(enclosed, stated) and not SECOND_THOUGHT.search(text, enclosed.end, stated.start):
        return enclosed.wordings + stated.wordings
    return _with_decimal_points(stated.wordings)


def label_answer(label: str) -> str:
    """The label, or the answer that it marks if it is a worked solution."""
    mark = _last_enclosed(label) or _last_stated(label, None)
    return mark.wordings[-1] if mark and mark.wordings else label


def _with_guess(wording: str, guess: str) -> list[str]:
    """Both as a list. A decimal after a fraction or a formula may also be its rounding."""
    listed = f"{wording} or {guess}"
    may_be_rounding = "." in guess and re.search(r"frac|sqrt|pi|/", wording)
    return [listed, f"{wording} ≈ {guess}"] if may_be_rounding else [listed]


def _rewords(box: Mark, stated: Mark) -> bool:
    """Whether a statement adds to a box and does not replace it: an option's letter and a value, or "see above"."""
    if not box.wordings or not stated.wordings:
        return False
    boxed = LAYOUT.sub(" ", box.wordings[0]).strip()
    said = LAYOUT.sub(" ", stated.wordings[0]).strip()
    if WORDS.fullmatch(boxed):
        return False
    if OPTION.match(boxed):
        return not OPTION.match(said)
    return bool(OPTION.fullmatch(said.strip("().")) or WORDS.fullmatch(said))


def _last_enclosed(text: str) -> Mark | None:
    """The last box or pair of tags, together with those just before it that give further answers."""
    tags = [Mark(tag.start(), tag.end(), _tagged(tag[1])) for tag in TAGS.finditer(text) if tag[1].strip(" \n.")]
    boxes = [box for box in _boxes(text) if not any(tag.start < box.start < tag.end for tag in tags)]
    marks = sorted(tags + boxes, key=lambda mark: mark.start)
    if not marks:
        return None
    group = [marks.pop()]
    while marks and _is_joint(text[marks[-1].end : group[0].start]):
        group.insert(0, marks.pop())
    if len(group) == 1:
        return group[0]
    answers = dict.fromkeys(mark.wordings[0].strip() if mark.wordings else "?" for mark in group)
    return Mark(group[0].start, group[-1].end, [" or ".join(answers)])


def _boxes(text: str) -> list[Mark]:
    """The outermost boxes. An empty one quotes the prompt, and one that never closes holds no answer."""
    boxes: list[Mark] = []
    without_escapes = re.sub(r"\\[\\{}]", "  ", text)
    position = 0
    while box := BOX.search(text, position):
        if not text.startswith("{", box.end()):
            content = re.split(r"[$\n]|\\[)\]]", text[box.end() :], maxsplit=1)[0]
            position = box.end() + len(content)
        else:
            end = closing_index(without_escapes, box.end())
            if end is None:
                return [*boxes, Mark(box.start(), len(text), [])]
            content = text[box.end() + 1 : end]
            position = end + 1
        if content.strip(" ."):
            boxes.append(Mark(box.start(), position, [content]))
    return boxes


def _is_joint(gap: str) -> bool:
    """Whether the text between two boxes lists them, and does not lead from one to the other."""
    gap = LAYOUT.sub(" ", gap)
    if not re.search(r"[^\W\d_]{2}", gap):
        return len(gap.strip()) < 20 and not re.search(r"[\d+]", re.sub(r"_\s*\d|\n *\d[.)]", "", gap))
    if len(gap) > MAX_GAP:
        return False
    if re.search(r"(?i)\b(?:or|alternatively)\b", gap):
        return not re.search(r"(?i)\b(?:wait|rather|actually)\b", gap)
    return bool(re.search(r"\band\b", gap)) and not CONCLUSION.search(gap) and not re.search(r"\.\s", gap)


def _tagged(content: str) -> list[str]:
    content = content.strip()
    if BOX.search(content) or PHRASE.search(content):
        return final_answer(content)
    sentences = prose.sentences(content)
    if len(sentences) == 1:
        return _wordings(sentences[0])
    is_bare_list = all(prose.starts_with_value(sentence) and len(sentence) <= 3 for sentence in sentences)
    return [", ".join(map(prose.joined, sentences))] if is_bare_list else [content, *prose.final_value(content)]


def _last_stated(text: str, enclosed: Mark | None) -> Mark | None:
    """The last phrase, after the last box, that is followed by an answer and not by a remark on the answer."""
    phrases = list(PHRASE.finditer(text, enclosed.end if enclosed else 0))
    for phrase in reversed(phrases[-MAX_PHRASES:]):
        if phrase["json"]:
            return Mark(phrase.start(), phrase.end("json"), [phrase["json"]])
        sentence, end = _following(text, phrase)
        if not sentence or not _states_answer(phrase, sentence, end, follows_box=enclosed is not None):
            continue
        is_second_guess = re.search(r"(?i)\bor (?:\w+ ){0,3}$", text[max(0, phrase.start() - 40) : phrase.start()])
        if is_second_guess:
            return Mark(phrase.start(), end, [])
        if not phrase["heading"]:
            sentence[-1] = prose.Token(sentence[-1].text.removesuffix("!"))  # an exclamation, not a factorial
        return Mark(phrase.start(), end, _wordings(sentence))
    return None


def _following(text: str, phrase: re.Match[str]) -> tuple[prose.Sentence, int]:
    """The sentence or the bulleted list after a phrase, and where it ends."""
    filler = FILLER.match(text, phrase.end())
    start = filler.end() if filler else phrase.end()
    is_new_line = "\n" in text[phrase.end() : start]
    bullets = BULLETS.match(text, start) if is_new_line else None
    if bullets:
        items = [line.strip()[1:].strip() for line in bullets[0].splitlines() if line.strip()]
        return next(iter(prose.sentences(", ".join(items))), []), bullets.end()
    sentence = next(iter(prose.sentences(text[start : start + prose.MAX_SENTENCE])), [])
    end = start
    for token in sentence:
        end = text.index(token.text, end) + len(token.text)
    return sentence, end


def _states_answer(phrase: re.Match[str], sentence: prose.Sentence, end: int, follows_box: bool) -> bool:
    """Whether the sentence after a phrase, which stops at `end`, is an answer. "The answer is correct" is none."""
    text = phrase.string
    before = text[max(0, phrase.start() - MAX_GAP) : phrase.start()].rpartition("\n")[2]
    is_bare_word = phrase["heading"] and not re.search("[:=\uff1a]", phrase[0])
    if is_bare_word and not re.fullmatch(r"(?i)[\W_]*(?:text\w*\W+)?(?:the )?(?:final )?", before):
        return False
    if FIRST_STEP.match(text, phrase.end()):
        return False
    if phrase[0] == "####":
        return prose.starts_with_value(sentence) and not re.match(r"\d+\.\s+\S", text[phrase.end() :].lstrip())
    is_final = before.lower().rstrip().endswith("final")
    if ASIDE.search(before) and (follows_box or phrase["heading"]):
        return False
    if follows_box and prose.has_value(sentence):
        return prose.starts_with_value(sentence) and bool(prose.leading_value(sentence))
    if prose.starts_with_value(sentence):
        return True
    is_last = not DIGIT.search(text, end)
    if prose.has_value(sentence):
        return is_final or is_last or bool(ESTIMATE.match(sentence[0].text))
    is_short = len(sentence) <= (MAX_WORDS if is_last else 2) and not sentence[-1].ends_clause
    return is_short and (is_final or bool(phrase["heading"]))


def _wordings(sentence: prose.Sentence) -> list[str]:
    """A marked sentence as it is and, if there are words around its value, that value."""
    whole = prose.joined(sentence)
    if all(token.kind is not prose.Kind.WORD for token in sentence) or BOUND.match(whole):
        return [whole]
    reason = None if prose.starts_with_value(sentence) else REASON.search(whole)
    if reason:
        claim = whole[: reason.start()]
        return [claim, *prose.final_value(claim)]
    if ESTIMATE.match(whole) and len(sentence) > 1:
        sentence = sentence[1:]
    value = prose.leading_value(sentence) if prose.starts_with_value(sentence) else prose.last_value(sentence)
    return [whole, *value]


def _with_decimal_points(wordings: list[str]) -> list[str]:
    """In a sentence, 3,5 may also be 3.5."""
    pointed = [DECIMAL_COMMA.sub(r"\1.\2", wording.strip()) for wording in wordings]
    return list(dict.fromkeys(wordings + pointed))


def _unmarked(text: str) -> list[str]:
    """The last value, and the words that may be the answer: a short text, or those after "the answer is"."""
    wordings = prose.final_value(text)
    if len(text.split()) <= MAX_BARE_WORDS:
        wordings.append(text)
    if phrases := list(PHRASE.finditer(text)):
        sentence, _ = _following(text, phrases[-1])
        if not prose.has_value(sentence):
            wordings.append(prose.joined(sentence))
    return wordings
