"""A call runs with the arguments that the model wrote, or the model is told why not."""

import asyncio
import json
import re
from types import SimpleNamespace
from typing import Any, Literal

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from lockstep import Environment, tool
from lockstep.rl.chat.byte_tokenizer import CHATML, write_byte_tokenizer
from lockstep.rl.chat.checks import check_tool_calls, written_call
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.chat.tool_calls import CallStyle, ToolCall, read_tool_calls
from lockstep.rl.errors import UserError
from lockstep.rl.task.environment import use_call_style


def template_with(call):
    """ChatML that lists its tools and writes the call `c` as `call` says."""
    calls = "{% for one in message.tool_calls or [] %}{% set c = one.function %}" + call + "{% endfor %}"
    return "{{ tools | tojson if tools }}" + CHATML.replace("{{ message.content }}", "{{ message.content }}" + calls)


BARE = '{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}'
TAGGED = (
    "{{ '<tool_call>\\n<function=' + c.name + '>\\n' }}{% for name, value in c.arguments | items %}"
    "{{ '<parameter=' + name + '>\\n' }}{{ value if value is string else value | tojson }}{{ '\\n</parameter>\\n' }}"
    "{% endfor %}{{ '</function>\\n</tool_call>' }}"
)
OWN_TEMPLATES = {
    "spelled out": CHATML,
    "tags": template_with(TAGGED),
    "bare": template_with(BARE),
    "python tag": template_with("<|python_tag|>" + BARE),
}


class Point(BaseModel):
    x: int


class Recorder(Environment):
    def __init__(self):
        self.calls = []

    @tool
    def shops(self, city: str = "every city", street: str | None = None, limit: int | None = None):
        self.calls.append((city, street, limit))

    @tool
    def typed(self, text: str, number: float, count: int | None, flag: bool, items: list[Any], table: dict[str, Any]):
        self.calls.append([text, number, count, flag, items, table])

    @tool
    def odd(self, size: Literal["1", "2"] = "1", point: Point | None = None):
        self.calls.append((size, point))


def run(turn, style=None, prompt=""):
    """Return the calls that ran, and the errors that the model was told."""
    environment = Recorder()
    use_call_style(environment, style or CallStyle())
    answer = environment.step(SimpleNamespace(response=turn, rendered_prompt=prompt))
    told = [message["content"] for message in asyncio.run(answer)] if answer else []
    return environment.calls, [text for text in told if text.startswith("Error: ")]


@pytest.fixture(scope="module", params=[*OWN_TEMPLATES, "qwen3_5_think", "qwen3_5_nothink", "qwen3_6"])
def chat_and_style(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    template = OWN_TEMPLATES.get(request.param)
    template = template or (request.getfixturevalue("real") / f"templates/{request.param}.jinja").read_text()
    write_byte_tokenizer(folder, 300, template)
    chat = ChatFormat(folder)
    return chat, check_tool_calls(chat)


PIECES = [
    *["007", "1.5", "null", "None", "True", '{"a": 1}', "[1]", '"', "\\n", "\n", "\r\n", " ", "é", ";", "}"],
    *["<tool_call>", "</tool_call>", "<think>", "</think>", "<function=shops>", "</function>", "</parameter>"],
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
NUMBERS = st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)
ARGUMENTS = st.fixed_dictionaries(
    {
        "text": TEXTS.filter(lambda text: not re.search(r"\n *</parameter>", text)),  # as a lost tag leaves it
        "number": NUMBERS,
        "count": st.none() | st.integers(),
        "flag": st.booleans(),
        "items": st.lists(VALUES, max_size=2),
        "table": st.dictionaries(TEXTS, VALUES, max_size=2),
    }
)


@given(arguments=ARGUMENTS)
def test_a_call_as_the_template_writes_it_runs_with_the_same_values(chat_and_style, arguments):
    chat, style = chat_and_style
    calls, errors = run(written_call(chat, "typed", arguments), style)
    wanted = [arguments[name] for name in ("text", "number", "count", "flag", "items", "table")]
    assert (repr(calls), errors) == (repr([wanted]), [])


def test_none_for_an_optional_text_is_none(chat_and_style):
    chat, style = chat_and_style
    turn = written_call(chat, "shops", {"city": "None", "street": None})
    assert run(turn, style) == ([("None", None, None)], [])
    word = "null" if "None" in style.words else "None"
    assert run(written_call(chat, "shops", {"street": word}), style) == ([("every city", word, None)], [])


def tagged(body):
    return f"<tool_call>\n<function=shops>\n{body}</function>\n</tool_call>"


CITY = "<parameter=city>\nOslo\n</parameter>\n"
LIMIT = "<parameter=limit>\n3\n</parameter>\n"
OSLO = '{"name": "shops", "parameters": {"city": "Oslo"}}'
IN_OSLO = ("Oslo", None, None)


@settings(max_examples=60)
@given(
    pieces=st.lists(st.sampled_from(["<parameter=limit>", "\n", "3", "</parameter>", "</function>", "</tool_call>"]))
)
def test_a_value_that_looks_like_the_rest_of_a_call_is_kept_or_refused(pieces):
    city = "".join(pieces)
    assume("\n</parameter>\n<parameter=limit>\n" not in city + "\n")  # two arguments are written in just this way
    calls, errors = run(tagged(f"<parameter=city>\n{city}\n</parameter>\n"))
    assert calls == ([] if errors else [(city, None, None)])


@pytest.mark.parametrize(
    ("turn", "calls"),
    [
        (OSLO, [IN_OSLO]),
        (f"<|python_tag|>{OSLO}; {OSLO}", [IN_OSLO] * 2),
        (f"<think>Hm.</think>I will look.\n{OSLO}", [IN_OSLO]),
        ('{"type": "function", "name": "shops", "parameters": {"limit": "3"}}', [("every city", None, 3)]),
        (f"<tool_call>{OSLO}</tool_call>", [IN_OSLO]),
        (
            f"<tool_call>{json.dumps({'name': 'shops', 'arguments': json.dumps({'city': 'Oslo'})})}</tool_call>",
            [IN_OSLO],
        ),
        (tagged("<parameter=city>Oslo</parameter><parameter=limit>3</parameter>"), [("Oslo", None, 3)]),
        (tagged("<parameter=city>\nA <parameter=x> tag\n</parameter>\n"), [("A <parameter=x> tag", None, None)]),
        (tagged(f"<parameter=city>\n{tagged(LIMIT)}\n</parameter>\n"), [(tagged(LIMIT), None, None)]),
        (f"I need <tool_call> or {tagged(LIMIT)}</think>{tagged(CITY)}", [IN_OSLO]),
        (f"</think>{tagged(CITY)}</think>", [IN_OSLO]),
        ('<tool_call>{"name": "odd", "arguments": {"size": "2"}}</tool_call>', [("2", None)]),
        (tagged("<parameter=size>\n2\n</parameter>\n").replace("shops", "odd"), [("2", None)]),
    ],
)
def test_a_call_in_any_known_form_runs(turn, calls):
    assert run(turn) == (calls, [])


@pytest.mark.parametrize(
    "turn",
    [
        tagged("<parameter=city>\nOslo\n"),
        tagged("<parameter=city>\nOslo\n" + LIMIT),
        tagged("<parameter=city>Oslo<parameter=limit>3</parameter>"),
        tagged("Oslo\n</parameter>\n" + LIMIT),
        tagged("<parameter city>\nOslo\n</parameter>\n"),
        tagged(CITY + "3\n"),
        tagged(CITY + "3\n</parameter>\n"),
        tagged(CITY + "</parameter>\n"),
        tagged(CITY).removesuffix("</tool_call>") + tagged(LIMIT),
        tagged(CITY + CITY),
        tagged(CITY + "</function>\n<function=shops>\n" + LIMIT),
        tagged("  <parameter=city>\n    Oslo\n  </parameter>\n"),
        tagged(CITY).removeprefix("<tool_call>"),
        tagged(CITY) + LIMIT,
        '<tool_call>{"name": "shops", "city": "Oslo"}</tool_call>',
        '<tool_call>{"name": "shops", "arguments": {}, "parameters": {"city": "Oslo"}}</tool_call>',
        '<tool_call>{"name": "shops", "arguments": {"city": "Oslo", "city": "Rome"}}</tool_call>',
        '<tool_call>{"name": "shops", "arguments": {"limit": true}}</tool_call>',
        '<tool_call>{"name": "odd", "arguments": {"point": {"x": 1, "y": 2}}}</tool_call>',
        f"<tool_call>{OSLO}{OSLO}</tool_call>",
        OSLO[:-1],
        f"```json\n{OSLO}\n```",
        "<|python_tag|>shops(city='Oslo')",
    ],
)
def test_a_malformed_call_does_not_run_and_the_model_is_told(turn):
    calls, errors = run(turn)
    assert (calls, len(errors)) == ([], 1)


def test_a_malformed_call_does_not_swallow_the_next():
    calls, errors = run(tagged("<parameter=city>\nRome\n") + "\n" + tagged(CITY))
    assert (calls, len(errors)) == ([IN_OSLO], 1)


@pytest.mark.parametrize(
    "turn",
    [
        '{"name": "Oslo", "population": 700000}',
        '{"name": "shops", "count": 3}',
        '{"name": "resnet", "parameters": {"depth": 50}}',
        f'{{"plan": {OSLO}}}',
        f"I called {OSLO} and found three.",
    ],
)
def test_an_answer_that_merely_is_json_is_no_call(turn):
    assert run(turn) == ([], [])


def test_the_template_decides_what_bare_json_is():
    assert run(OSLO, CallStyle(is_bare=False)) == ([], [])
    calls, (error,) = run(OSLO.replace("shops", "shop"), CallStyle(is_bare=True))
    assert not calls and "there is no tool shop" in error


def test_a_call_in_thinking_that_the_prompt_opened_does_not_count():
    assert run(tagged(CITY), prompt="assistant\n<think>\n") == ([], [])


def test_a_reward_reads_calls_without_knowing_the_tools():
    assert read_tool_calls(OSLO) == read_tool_calls(tagged(CITY)) == [ToolCall("shops", {"city": "Oslo"})]


@pytest.mark.parametrize(
    "call",
    [
        "[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}",
        "<tool_call>{{ c }}</tool_call>",
        TAGGED.replace("value if value is string", "value | trim if value is string"),
        "",
    ],
)
def test_a_template_whose_calls_do_not_read_back_is_refused(tmp_path, call):
    write_byte_tokenizer(tmp_path, 300, template_with(call))
    with pytest.raises(UserError, match="does not read back"):
        check_tool_calls(ChatFormat(tmp_path))
