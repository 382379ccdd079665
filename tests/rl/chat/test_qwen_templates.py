"""Qwen2.5's and Qwen3's conversations. The templates here lay them out as the published ones do, in fewer words."""

import json
from functools import cache

import pytest

from lockstep.rl.chat.checks import check_shown, check_text, check_tool_calls, check_turns
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.chat.tool_calls import ToolCall, read_tool_calls
from lockstep.rl.chat.turns import TurnSplitter
from lockstep.rl.errors import UserError
from tests.rl.chat.test_turns import CALLS, TOOL, assistant, shown, tool, user, write_tokenizer

DEFAULT_SYSTEM = "You are Qwen."
LAYOUT = r"""
{%- set given = messages[0].role == 'system' %}
{%- set system = [messages[0].content] if given else default_system %}
{%- if tools %}
    {%- set listed = '<tools>\n' + tools | map('tojson') | join('\n') + '\n</tools>' %}
    {%- set system = system + [listed + '\n\nCall them in <tool_call></tool_call>.'] %}
{%- endif %}
{{- '<|im_start|>system\n' + system | join('\n\n') + '<|im_end|>\n' if system }}
{%- for m in messages[given | int:] %}
    {%- if m.role == 'assistant' %}
        {%- set is_current = 'user' not in messages[loop.index + given | int:] | map(attribute='role') %}
        {{- '<|im_start|>assistant\n' + thought(m, is_current, loop.last) + answer(m) }}
        {%- for call in m.tool_calls %}
            {{- '\n' if answer(m) or not loop.first }}
            {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- elif m.role == 'tool' %}
        {{- '<|im_start|>user' if loop.previtem.role != 'tool' }}
        {{- '\n<tool_response>\n' + m.content + '\n</tool_response>' }}
        {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}
    {%- else %}
        {{- '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{{- '<|im_start|>assistant\n' + opening if add_generation_prompt }}"""
QWEN2 = rf"""
{{%- set default_system = ['{DEFAULT_SYSTEM}'] %}}
{{%- set opening = '' %}}
{{%- macro thought(m, is_current, is_last) %}}{{% endmacro %}}
{{%- macro answer(m) %}}{{{{ m.content }}}}{{% endmacro %}}"""
QWEN3 = r"""
{%- set default_system = [] %}
{%- set opening = '<think>\n\n</think>\n\n' if enable_thinking is false else '' %}
{%- macro thought(m, is_current, is_last) %}
    {%- set text = (m.reasoning_content or m.content.rpartition('</think>')[0].replace('<think>', '')).strip('\n') %}
    {{- '<think>\n' + text + '\n</think>\n\n' if is_current and (text or is_last) }}
{%- endmacro %}
{%- macro answer(m) %}{{ m.content.rpartition('</think>')[2].lstrip('\n') }}{% endmacro %}"""
TEMPLATES = {"qwen2": QWEN2 + LAYOUT, "qwen3": QWEN3 + LAYOUT}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
RESULTS = "<|im_start|>user\n<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response><|im_end|>\n"
ANSWERING = "<|im_start|>assistant\n"
NO_THOUGHT = "<think>\n\n</think>\n\n"

on_both = pytest.mark.parametrize("family", TEMPLATES)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    @cache
    def build(family, **options):
        folder = tmp_path_factory.mktemp("chat")
        write_tokenizer(folder, TEMPLATES[family])
        return ChatFormat(folder, **options)

    return build


def test_qwen2_has_a_system_prompt_unless_the_run_gives_one(chats):
    question = f"<|im_start|>user\nQ<|im_end|>\n{ANSWERING}"
    assert chats("qwen2").render("Q") == f"<|im_start|>system\n{DEFAULT_SYSTEM}<|im_end|>\n{question}"
    assert chats("qwen2", system_prompt="S").render("Q") == f"<|im_start|>system\nS<|im_end|>\n{question}"
    with pytest.raises(UserError, match="no such switch"):
        chats("qwen2", thinking=False)


@pytest.mark.parametrize(("thinking", "opening"), [(None, ""), (True, ""), (False, NO_THOUGHT)])
def test_qwen3_opens_its_own_thinking_unless_that_is_switched_off(chats, thinking, opening):
    assert chats("qwen3", thinking=thinking).render("Q") == f"<|im_start|>user\nQ<|im_end|>\n{ANSWERING}{opening}"


@on_both
def test_a_base_model_stops_at_the_end_of_a_turn_too(tmp_path, family):
    write_tokenizer(tmp_path, TEMPLATES[family])
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token": "<|endoftext|>"}))
    chat = ChatFormat(tmp_path)
    assert chat.stop_tokens == chat.encode("<|endoftext|><|im_end|>")


@on_both
def test_the_guards_accept_the_template_and_refuse_text_that_has_been_through_it(chats, family):
    chat = chats(family)
    check_turns(chat)
    check_shown(chat, [{"role": "system", "content": "S"}, user("Q"), assistant("", tool_calls=CALLS), tool("1")])
    assert check_tool_calls(chat).is_bare is False
    check_text("What is <think> for?", None, chat.markups, ())
    with pytest.raises(UserError, match="chat markup already"):
        check_text(chat.render("Q"), None, chat.markups, ())


def test_calls_are_read_only_after_the_thinking_that_the_model_opened():
    assert read_tool_calls(f"<think>\nMaybe {CALL}\n</think>\n\n{CALL}\n{CALL}") == [ToolCall("add", {"a": 1})] * 2
    assert read_tool_calls(f"<think>\nMaybe {CALL}") == []


@pytest.mark.parametrize(
    ("family", "thinking", "opening"), [("qwen2", None, ""), ("qwen3", None, ""), ("qwen3", False, NO_THOUGHT)]
)
def test_an_observation_is_what_lies_between_two_turns(chats, family, thinking, opening):
    chat = chats(family, thinking=thinking)
    (end,) = chat.encode("<|im_end|>")
    assert chat.observation([tool("1"), tool("2")], end) == chat.encode(f"\n{RESULTS}{ANSWERING}{opening}")
    assert chat.observation([user("U")], end) == chat.encode(f"\n<|im_start|>user\nU<|im_end|>\n{ANSWERING}{opening}")


@pytest.mark.parametrize("first", [assistant("A1", reasoning_content="R1"), assistant("<think>R1</think>A1")])
def test_qwen3_is_trained_without_the_reasoning_of_earlier_questions(chats, first):
    messages = [user("Q1"), first, user("Q2"), assistant("A2", reasoning_content="R2")]
    start = f"<|im_start|>user\nQ1<|im_end|>\n{ANSWERING}"
    assert shown(chats("qwen3"), messages) == [
        f"{start}⟦<think>\nR1\n</think>\n\nA1<|im_end|>⟧",
        f"{start}A1<|im_end|>\n<|im_start|>user\nQ2<|im_end|>\n{ANSWERING}⟦<think>\nR2\n</think>\n\nA2<|im_end|>⟧",
    ]
    assert shown(chats("qwen3", thinking=False), messages)[0] == f"{start}{NO_THOUGHT}⟦A1<|im_end|>⟧"


@on_both
def test_the_turns_of_a_tool_loop_share_a_sequence(chats, family):
    thoughts = [{"reasoning_content": text} if family == "qwen3" else {} for text in ("R1", "R2")]
    calling = assistant("Adding.", tool_calls=CALLS * 2, **thoughts[0])
    (text,) = shown(chats(family), [user("Q"), calling, tool("1"), tool("2"), assistant("A", **thoughts[1])], [TOOL])
    first, second = (f"<think>\n{one['reasoning_content']}\n</think>\n\n" if one else "" for one in thoughts)
    assert json.dumps(TOOL) in text
    assert text.endswith(f"⟦{first}Adding.\n{CALL}\n{CALL}<|im_end|>⟧\n{RESULTS}{ANSWERING}⟦{second}A<|im_end|>⟧")


def test_a_turn_of_qwen3_without_reasoning_is_known_to_close_its_thinking_at_once(chats):
    (turn,) = TurnSplitter(chats("qwen3")).split([user("Q"), assistant("A")], [1])
    assert turn.response == f"{NO_THOUGHT}A"
    assert turn.opens_thinking and not turn.has_reasoning
