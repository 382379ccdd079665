"""Runs the checkpoint's chat template, so that its output depends on the conversation and the settings alone."""

import calendar
import copy
import json
import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from functools import partial
from itertools import pairwise
from typing import Any, Self

import jinja2

from lockstep.rl.chat.thinking import ThinkingOptions, with_reasoning_apart, with_reasoning_spelled_out
from lockstep.rl.chat.tool_calls import Schemas
from lockstep.rl.errors import UserError
from lockstep.rl.samples import Messages

HOW_TO_CALL = 'Call one with <tool_call>{"name": NAME, "arguments": {...}}</tool_call>'
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "Does nothing.",
        "parameters": {
            "type": "object",
            "properties": {"text": {"type": "string", "description": "any"}},
            "required": ["text"],
        },
    },
}
PROBE_REASONING = "THE REASONING"
PROBE_ANSWER = {"role": "assistant", "content": "THE ANSWER", "reasoning_content": PROBE_REASONING}
MONTHS = "January February March April May June July August September October November December".split()
WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
DIRECTIVE = re.compile(r"%([-_0^#]?)[EO]?(.)")


class ChatTemplate:
    def __init__(self, tokenizer: Any, thinking: ThinkingOptions, today: date) -> None:
        self._tokenizer = tokenizer
        given = tokenizer.chat_template
        self.source = "\n".join(given.values()) if isinstance(given, dict) else given
        self._thinking = thinking
        self._today = today
        self._refuse_randomness()
        self.knows_tools = "tools" in self.source and self._shows_tools()
        written = self._render_answer(PROBE_ANSWER)
        self.shows_reasoning = PROBE_REASONING in written
        spelled = with_reasoning_spelled_out(PROBE_ANSWER)
        self._needs_reasoning_apart = self.shows_reasoning and self._render_answer(spelled) != written

    def with_thinking(self, thinking: ThinkingOptions) -> Self:
        other = copy.copy(self)
        other._thinking = thinking
        return other

    def apply(self, messages: Messages, tools: Schemas = (), add_generation_prompt: bool = True) -> str:
        """Render the whole conversation at once: a template is not a function of single messages."""
        if self._needs_reasoning_apart:  # Qwen3.8's would put an empty thinking before the one in the content
            messages = list(map(with_reasoning_apart, messages))
        if self.knows_tools:
            return self._render(messages, tools, add_generation_prompt)
        return self._render(spelled_out(messages, tools), (), add_generation_prompt)

    def _render(self, messages: Messages, tools: Schemas, add_generation_prompt: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                list(tools) or None,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                strftime_now=partial(format_date, self._today),
                **self._thinking.variables(),
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UserError(f"The chat template refuses the conversation: {error}") from None

    def _render_answer(self, answer: Mapping[str, Any]) -> str:
        return self._render([{"role": "user", "content": "?"}, answer], (), add_generation_prompt=False)

    def _shows_tools(self) -> bool:
        """Whether the template shows the tools that it is given. It may mention tools without taking any."""
        try:
            return "probe_tool" in self._render([{"role": "user", "content": "?"}], [PROBE_TOOL], True)
        except UserError:
            return True  # it reads them, and will say what it objects to if the run has any

    def _refuse_randomness(self) -> None:
        """Refuse a template that draws at random."""
        try:
            words = [(kind, text) for _, kind, text in jinja2.Environment().lex(self.source) if kind != "whitespace"]
        except jinja2.TemplateError as error:
            raise UserError(f"The chat template is not valid Jinja: {error}") from None
        for first, second in pairwise(words):
            if (first, second) == (("operator", "|"), ("name", "random")) or second == ("name", "lipsum"):
                raise UserError(
                    f"The chat template uses Jinja's `{second[1]}`, so no seed could repeat a run's prompts. "
                    "Put fixed text in its place."
                )


def parse_date(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise UserError(f"--date must be a day as YYYY-MM-DD, such as 2026-01-31, not {text!r}.") from None


def format_date(day: date, pattern: str) -> str:
    """Return what `strftime` gives for the start of `day` in UTC and in English, whatever the zone and the locale."""
    month = MONTHS[day.month - 1]
    weekday = WEEKDAYS[day.weekday()]
    fixed = {
        "a": weekday[:3],
        "A": weekday,
        "b": month[:3],
        "B": month,
        "c": f"{weekday[:3]} {month[:3]} {day.day:2} 00:00:00 {day.year}",
        "h": month[:3],
        "p": "AM",
        "P": "am",
        "r": "12:00:00 AM",
        "s": str(calendar.timegm(day.timetuple())),
        "x": f"{day:%m/%d/%y}",
        "X": "00:00:00",
    }

    def fill(directive: re.Match[str]) -> str:
        flag, letter = directive.groups()
        if letter not in fixed:
            return f"%{flag}{letter}"
        return fixed[letter].upper() if flag == "^" else fixed[letter]

    return datetime.combine(day, time(), UTC).strftime(DIRECTIVE.sub(fill, pattern))


def spelled_out(messages: Messages, tools: Schemas) -> Messages:
    """Return the same conversation in system, user and assistant text alone, for a template that knows no tools."""
    plain: list[dict[str, Any]] = []
    previous_role = None
    for message in messages:
        calls = [f"<tool_call>{json.dumps(call['function'])}</tool_call>" for call in message.get("tool_calls") or ()]
        role = message["role"]
        text = "\n".join(filter(None, [message["content"], *calls]))
        if role == "tool":
            role = "user"
            text = f"<tool_response>{text}</tool_response>"
            if previous_role == "tool":
                text = f"{plain.pop()['content']}\n{text}"
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        plain.append(others | {"role": role, "content": text})
        previous_role = message["role"]
    if tools:
        own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        lines = [*own, "You have these tools:", *map(json.dumps, tools), HOW_TO_CALL]
        plain.insert(0, {"role": "system", "content": "\n".join(lines)})
    return plain
