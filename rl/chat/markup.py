"""Recognizes text that has been through a chat template already.

Such text opens with a turn's header, or stops at the assistant's. Text that only names a token does neither.
"""

import re
from dataclasses import dataclass

TAG = re.compile(r"<[^<>\s]{1,40}>")
UPPER_CASE_TAG = re.compile(r"\[/?[A-Z_]{3,20}\]")
PLAIN_HEADERS = ("Assistant:", "ASSISTANT:", "### Response:")
TAIL = 400  # the characters at the end that may hold the assistant's header

BAR = "\N{FULLWIDTH VERTICAL LINE}"
BOS = (
    rf"(<s>|<bos>|<BOS_TOKEN>|<\|(begin_of_text|startoftext|endoftext)\|>|<{BAR}begin.of.sentence{BAR}>|\[gMASK\]<sop>)"
)
ROLE = "(system|developer|user)"
# What may follow the assistant's header: nothing, or the start of its thinking.
OPEN_TURN = r"(\s*+[^\n]*?\s*+<think>(\s*</think>)?)?\s*\Z"


@dataclass(frozen=True)
class Markup:
    """How to recognize the output of one family of chat templates."""

    clue: str  # every text in this markup has it among its `clues`; empty if there is no such string
    opening: str  # a pattern for the start of a conversation
    answering: str  # a pattern for the assistant's header
    needs_both: bool = False  # either alone could be ordinary text

    def matches(self, text: str) -> bool:
        """Whether `text` is in this markup already."""
        opens = re.match(rf"\s*{BOS}?\s*({self.opening})", text, re.DOTALL) is not None
        # After a space or a quote, a header is being talked about.
        standing = "" if self.needs_both else r"(?<![ `'\"])(?<!\A)"
        answers = re.search(f"{standing}({self.answering}){OPEN_TURN}", text[-TAIL:]) is not None
        return (opens and answers) if self.needs_both else (opens or answers)


WELL_KNOWN = (
    Markup("<|im_start|>", rf"<\|im_start\|>{ROLE}(\r?\n|\\n|<\|im_sep\|>)", r"<\|im_start\|>assistant(<\|im_sep\|>)?"),
    Markup("<|start_header_id|>", rf"<\|start_header_id\|>{ROLE}<\|end_header_id\|>", r">assistant<\|end_header_id\|>"),
    Markup("<|header_start|>", rf"<\|header_start\|>{ROLE}<\|header_end\|>", r">assistant<\|header_end\|>"),
    Markup("<|start_of_role|>", rf"<\|start_of_role\|>{ROLE}<\|end_of_role\|>", r">assistant<\|end_of_role\|>"),
    Markup("<start_of_turn>", rf"<start_of_turn>{ROLE}\r?\n", "<start_of_turn>model"),
    Markup("<|start|>", rf"<\|start\|>{ROLE}<\|message\|>", r"<\|start\|>assistant"),
    Markup("<|user|>", rf"<\|{ROLE}\|>(\r?\n|\w)", r"<\|assistant\|>"),
    Markup("<|im_middle|>", r"<\|im_(system|user)\|>\w+<\|im_middle\|>", r">assistant<\|im_middle\|>"),
    Markup("<|USER_TOKEN|>", r"<\|START_OF_TURN_TOKEN\|><\|", r"<\|CHATBOT_TOKEN\|>"),
    Markup(f"<{BAR}User{BAR}>", rf"<{BAR}User{BAR}>\w", f"<{BAR}Assistant{BAR}>"),
    Markup("[INST]", r"\[(INST|SYSTEM_PROMPT)\]", r"\[/INST\]", needs_both=True),
    Markup("[INST]", r"(?<=<s>)\s*\[INST\]|\[INST\] <<SYS>>", r"\[/INST\]"),
    Markup("Assistant:", "(User|Human):|A conversation between", r"\sAssistant:", needs_both=True),
    Markup("ASSISTANT:", "USER:|A chat between", r"\sASSISTANT:", needs_both=True),
    Markup("### Response:", "### Instruction:|Below is an instruction", "### Response:", needs_both=True),
)


def clues(text: str) -> set[str]:
    """Return the tags and the headers in `text`. It is quick, so only files with a clue need a closer look."""
    headers = [header for header in PLAIN_HEADERS if header in text]
    return {*TAG.findall(text), *UPPER_CASE_TAG.findall(text), *headers}


def own_markup(before: str, after: str) -> Markup | None:
    """Describe a template by what it writes before and after a lone user message. None if that is next to nothing."""
    answering = after.partition("<think>")[0].strip()
    if not before.strip() or not answering:
        return None
    first_word = re.match(r"\s*(<[^<>]+>|\S+)", before)
    assert first_word
    opening = f"{re.escape(first_word[1])}.*\\S\\s*{re.escape(answering)}"
    found = sorted(clues(answering))
    if len(found) > 1:
        return Markup(found[0], opening, re.escape(answering))
    return Markup(found[0] if found else "", re.escape(first_word[1]), re.escape(answering), needs_both=True)
