"""Qwen3.8's ways to think, in data, in the endpoint and in an agent's episode. The template here has them in short."""

import asyncio

import openai
import pytest

from lockstep.rl.config import Config
from lockstep.rl.errors import UserError
from lockstep.rl.task.model import open_model_and_chat
from tests.rl.agent.played import Played
from tests.rl.chat.test_turns import assistant, shown, user
from tests.rl.endpoint.served import HI, MODEL, chat_with, serve

TEMPLATE = r"""
{%- set effort = reasoning_effort | default('xhigh') %}
{%- if enable_thinking is not false %}
    {{- raise_exception('No effort ' + effort) if effort not in ('low', 'medium', 'xhigh') }}
    {{- '<|im_start|>system\nEffort: ' + effort + '<|im_end|>\n' }}
{%- endif %}
{%- for m in messages %}
    {%- set is_kept = preserve_thinking is not false or 'user' not in messages[loop.index:] | map(attribute='role') %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {{- '<think>\n' + m.reasoning_content | default('') + '\n</think>\n\n' if m.role == 'assistant' and is_kept }}
    {{- m.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' + ('\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""
HISTORY = [user("Q1"), assistant("A1", reasoning_content="R1"), user("Q2")]


def ask(served, messages=HI, **body):
    served.client.chat.completions.create(model=MODEL, messages=messages, extra_body=body)
    return served.sampler.prompt


@pytest.mark.parametrize("content", ["<think>\nR\n</think>\n\nA", "<think>R</think>A", "R\n</think>\n\nA"])
def test_reasoning_within_the_content_is_trained_and_shown_as_if_it_had_its_own_field(tmp_path, content):
    chat = chat_with(tmp_path, TEMPLATE)
    (text,) = shown(chat, [user("Q1"), assistant(content), user("Q2"), assistant(content)])
    turn = "<|im_start|>assistant\n<think>\n⟦R\n</think>\n\nA<|im_end|>⟧"
    assert text.endswith(f"Q1<|im_end|>\n{turn}\n<|im_start|>user\nQ2<|im_end|>\n{turn}")


def test_a_users_mention_of_the_tag_is_no_reasoning(tmp_path):
    assert "user\nWhat is </think> for?<|im_end|>" in chat_with(tmp_path, TEMPLATE).render("What is </think> for?")


def test_a_runs_settings_reach_the_template(models, tmp_path):
    for file in models("text").iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)

    def rendered(**settings):
        _, chat = open_model_and_chat(Config(model=str(tmp_path), **settings), is_trained=True)
        return chat.render(HISTORY)

    assert "Effort: xhigh" in rendered() and "R1" in rendered()
    assert "Effort: low" in rendered(reasoning_effort="low")
    assert "R1" not in rendered(preserve_thinking=False)


@pytest.mark.parametrize(
    ("template", "settings", "cause"),
    [
        (TEMPLATE, {"reasoning_effort": "high"}, "No effort high"),
        (TEMPLATE, {"reasoning_effort": "low", "thinking": False}, "no effect while thinking is off"),
        ("{{ messages }}", {"reasoning_effort": "low"}, "--reasoning-effort has no effect"),
        ("{{ messages }}", {"preserve_thinking": True}, "--preserve-thinking has no effect"),
    ],
)
def test_a_setting_that_the_template_cannot_follow_is_refused(tmp_path, template, settings, cause):
    with pytest.raises(UserError, match=cause):
        chat_with(tmp_path, template, **settings)


def test_a_request_replaces_the_servers_options_one_by_one(tmp_path):
    with serve(chat_with(tmp_path, TEMPLATE, reasoning_effort="medium", preserve_thinking=False)) as served:
        assert "Effort: medium" in ask(served, HISTORY) and "R1" not in served.sampler.prompt
        assert "Effort: low" in ask(served, HISTORY, reasoning_effort="low") and "R1" not in served.sampler.prompt
        assert "Effort: xhigh" in ask(served, chat_template_kwargs={"reasoning_effort": "xhigh"})
        assert "Effort" not in ask(served, reasoning_effort="none")
        assert "R1" in ask(served, HISTORY, chat_template_kwargs={"preserve_thinking": True})
        assert "Effort: medium" in served.sampler.prompt

        with pytest.raises(openai.BadRequestError, match="No effort high"):
            ask(served, reasoning_effort="high")
        with pytest.raises(openai.BadRequestError, match="differs from"):
            ask(served, reasoning_effort="low", chat_template_kwargs={"reasoning_effort": "xhigh"})


@pytest.mark.parametrize(("effort", "num_branches"), [("xhigh", 0), ("low", 1)])
def test_an_agent_that_changes_its_effort_starts_a_branch_with_the_new_instruction(tmp_path, effort, num_branches):
    played = Played(chat_with(tmp_path, TEMPLATE))

    async def agent():
        reply = await played.ask([user("q")])
        await played.ask([user("q"), reply, user("more")], reasoning_effort=effort)

    asyncio.run(agent())
    assert f"Effort: {effort}" in played.text(played.sampler.requests[1].prompt_tokens)
    assert len(played.sample().branches) == num_branches
