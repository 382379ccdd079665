r"""Finds LaTeX whose backslash was read as an escape, as `"\boxed"` is in JSON, TOML and Python.

Tabs and newlines are ordinary text, so one counts only where what follows it makes no sense as a word.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from lockstep.rl.errors import UserError

ESCAPES = {
    "a": ("\a", "a bell character"),
    "b": ("\b", "a backspace"),
    "f": ("\f", "a form feed"),
    "n": ("\n", "a line break"),
    "r": ("\r", "a carriage return"),
    "t": ("\t", "a tab"),
    "v": ("\v", "a vertical tab"),
}
# Commands that, without their first letter, are no word of prose or code.
COMMANDS = r"""
    acute aleph alpha angle approx arccos arcsin arctan arg ast
    backslash bar because begin beta bf big[a-z]* binom bm bmod boldsymbol bot boxed bullet
    fbox flat floor forall frac frown
    nabla neq(?=\\) noindent nonumber notin nsubseteq
    rangle rbrace rceil rfloor rho right rightarrow rightleftharpoons rm rvert
    tbinom text(?=\{) textbf textit(?=\{) textrm textsf textstyle texttt therefore theta tilde times triangle
    tfrac(?=[{\d\\]) var[a-z]+ vdash vdots vec vee vert vspace
    a[a-z]+(?=\{) b[a-z]+(?=\{) f[a-z]+(?=\{) v[a-z]+(?=\{) tan(?=[(^\\]|\x20[a-z]\b(?!\s*=))
""".split()
# Reading a CSV file turns the carriage return of \right into a line break.
COMMANDS += ["nightarrow", r"night(?=[)\]|\\])"]
# Commands that leave a word or a letter, which a line or a cell may well begin with.
SHORT_COMMANDS = r"ne(?![\^_]) neg neq nexists ngeq nleq nmid not nparallel nu tan tanh tau text to top".split()
OPERATORS = ("neq", "to")
CONTEXT = 200  # characters on each side

NEVER_TYPED = re.compile(r"([\b\f])([A-Za-z]{0,20})")  # a backspace or a form feed, and the letters after it
INTACT = re.compile(r"\\[abfnrtv][a-z]+")
CLOSES_MATH = re.compile(r"[^$]*(?<!\s)\$(?![\w{($])")
SPACED_LEFT = re.compile(r"[\w)}] \Z")
TIGHT_LEFT = re.compile(r"((?<![A-Za-z])[A-Za-z]|[\d)}])\Z")
OPERAND = re.compile(r" ?-?(\d+(?![\d:=]| =)|\\)| [A-Za-z](?![A-Za-z]| =)")


def _remains(letter: str) -> re.Pattern[str]:
    """Return a pattern for `letter`'s control character and the rest of a command. A short one's is `short`."""

    def rests(commands: list[str]) -> str:
        return "|".join(command[1:] for command in commands if command[0] == letter) or "(?!)"

    character = ESCAPES[letter][0]
    return re.compile(f"{character}(?:{rests(COMMANDS)}|(?P<short>{rests(SHORT_COMMANDS)}))(?![A-Za-z])")


REMAINS = [(letter, character, _remains(letter)) for letter, (character, _) in ESCAPES.items()]


def lost_backslash(text: str) -> str | None:
    """Describe the first LaTeX command in `text` that lost its backslash, or return None."""
    for letter, character, remains in REMAINS:
        if character not in text:
            continue
        for found in remains.finditer(text):
            if not found["short"] or _reads_as_latex(letter + found["short"], found):
                return _describe(letter, found[0][1:])
    return None


def check_backslashes(name: str, value: Any) -> None:
    r"""Refuse a setting, or a schema, in whose strings a backslash was lost. `name` is the subject of the error.

    Nobody types a backspace or a form feed on purpose, so `"regex:\bword\b"` is refused too.
    """
    for text in strings_in(value):
        if problem := lost_backslash(text):
            raise UserError(f"{name} {problem}")
        if found := NEVER_TYPED.search(text):
            letter = "b" if found[1] == "\b" else "f"
            raise UserError(f"{name} {_describe(letter, found[2])}")


def strings_in(value: Any) -> Iterator[str]:
    """Yield every string in a value of JSON's types, without the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(item)


def _reads_as_latex(command: str, found: re.Match[str]) -> bool:
    """Whether a short command's remains are all of the text, join two operands, or stand in inline math."""
    text = found.string
    if found[0] == text:
        return True
    before = text[max(0, found.start() - CONTEXT) : found.start()]
    after = text[found.end() : found.end() + CONTEXT]
    if command in OPERATORS and OPERAND.match(after):
        if SPACED_LEFT.search(before):
            return True
        if TIGHT_LEFT.search(before) and after[0] in " \\":
            return True
    if INTACT.search(before + after):
        return False
    line_before = before.rpartition("\n")[2].replace("\\$", "").replace("$$", "")
    line_after = after.partition("\n")[0]
    in_dollars = line_before.count("$") % 2 == 1 and CLOSES_MATH.match(line_after) is not None
    in_brackets = line_before.rfind("\\(") > line_before.rfind("\\)") and "\\)" in line_after
    return in_dollars or in_brackets


def _describe(letter: str, rest: str) -> str:
    """Return the message for the escape `letter` followed by the `rest` of its command."""
    character = ESCAPES[letter][1]
    command = f"\\r{rest}" if letter == "n" and rest.startswith("ight") else f"\\{letter}{rest}"
    return (
        f"has {character} where {command} was meant: in double quotes, {command[:2]} is an escape. "
        f"Write \\{command}, or use single quotes in TOML and r'...' in Python."
    )
