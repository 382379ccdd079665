"""Which reply a call goes on from, and the sample that an episode's branches become."""

import asyncio
import random
from itertools import permutations

import numpy as np
import pytest

from lockstep.rl.algorithms.batch import make_batch, to_data
from lockstep.rl.chat.byte_tokenizer import write_byte_tokenizer
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.chat.tool_calls import read_tool_calls
from lockstep.rl.config import Config
from lockstep.rl.rewards.text import final_text
from lockstep.rl.samples import Scored
from lockstep.rl.sampling.agent.branches import latest
from tests.rl.agent.played import BLANK, CALLING, HIDDEN, THINKING, TOOLS, Played, Scripted, user

SWITCHING = THINKING.replace("<think>\n", "<think>\n{% if enable_thinking is false %}\n\n</think>\n\n{% endif %}")


def with_call(message, **changes):
    (call,) = message["tool_calls"]
    return message | {"tool_calls": [{"id": "mine", "type": "function", "function": call["function"] | changes}]}


def without(message, *keys):
    return {key: value for key, value in message.items() if key not in keys}


SAME = {
    "echoed": lambda m: m,
    "re-serialized": lambda m: with_call(m, arguments='{\n "a": "\\u00e9", "b": 2}'),
    "no reasoning": lambda m: without(m, "reasoning_content", "reasoning"),
    "null content": lambda m: m | {"content": None},
    "no content": lambda m: without(m, "content"),
    "spaces": lambda m: m | {"content": f"{m['content'].strip()}\n"},
    "parts": lambda m: m | {"content": [{"type": "text", "text": "Add"}, {"type": "text", "text": "ing."}]},
    "inline": lambda m: without(m, "reasoning_content", "reasoning") | {"content": "<think>why</think>Adding."},
}
EDITED = {
    "argument": lambda m: with_call(m, arguments='{"a": "é", "b": 3}'),
    "text": lambda m: m | {"content": "Subtracting."},
    "reasoning": lambda m: without(m, "reasoning") | {"reasoning_content": "other"},
}


@pytest.mark.parametrize("name", [*SAME, *EDITED])
def test_a_reply_that_comes_back_in_any_form_is_extended_and_an_edited_one_is_not(chat, name):
    played = Played(chat, lambda seed: CALLING)

    async def agent():
        messages = [user("q")]
        for _ in range(3):
            reply = (SAME | EDITED)[name](await played.ask(messages, tools=TOOLS))
            messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "4"}]

    asyncio.run(agent())
    sample = played.sample()
    first, _, last = (request.prompt_tokens.tolist() for request in played.sampler.requests)
    if name in EDITED:
        assert len(sample.branches) == 2 and HIDDEN not in last
        return
    reply = [HIDDEN, *chat.encode(f"{CALLING}<|im_end|>")]
    between = chat.encode(
        "\n<|im_start|>user\n<tool_response>4</tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n"
    )
    assert last == [*first, *reply, *between, *reply, *between]
    assert not sample.branches and sample.response_tokens == (*last[len(first) :], *reply)
    assert sample.loss_mask == tuple(([1] * len(reply) + [0] * len(between)) * 2 + [1] * len(reply))
    assert [turn["role"] for turn in sample.turns] == ["assistant", "tool"] * 2 + ["assistant"]


@pytest.mark.parametrize(
    ("written_back", "is_extended"),
    [
        ({"reasoning_content": "why", "content": "one</think>two"}, True),
        ({"content": "one</think>two"}, True),
        ({"content": "<think>why</think>one</think>two"}, True),
        ({"reasoning_content": "why", "content": "three</think>two"}, False),
        ({"content": "<think>why</think>three</think>two"}, False),
    ],
)
def test_a_stray_closing_tag_in_a_reply_hides_no_edit_and_starts_no_branch(chat, written_back, is_extended):
    played = Played(chat, lambda seed: "why</think>one</think>two")

    async def agent():
        await played.ask([user("q")])
        await played.ask([user("q"), {"role": "assistant", **written_back}, user("more")])

    asyncio.run(agent())
    assert (HIDDEN in played.sampler.requests[-1].prompt_tokens) == is_extended


@pytest.mark.parametrize(
    ("asked", "suffix", "kept"),
    [({"stop": ["END"]}, "", "one END"), ({"stop": ["END"]}, "END", "one END"), ({"max_tokens": 13}, "", "one")],
)
def test_a_reply_that_was_cut_short_is_extended_with_the_end_of_its_turn(chat, asked, suffix, kept):
    played = Played(chat, lambda seed: "</think>\none END two")

    async def agent():
        reply = await played.ask([user("q")], **asked)
        await played.ask([user("q"), {"role": "assistant", "content": reply["content"] + suffix}, user("more")])

    asyncio.run(agent())
    prompt = played.text(played.sampler.requests[1].prompt_tokens)
    assert f"<think>\n~</think>\n{kept}<|im_end|>\n<|im_start|>user\nmore" in prompt
    assert not played.sample().branches


def test_under_qwens_template_earlier_thinking_stays_after_a_users_message(real, tmp_path):
    write_byte_tokenizer(tmp_path, 320, (real / "templates/qwen3_5_think.jinja").read_text())
    call = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
    played = Played(ChatFormat(tmp_path), lambda seed: f"why\n</think>\n\n{call}")

    async def agent():
        reply = without(await played.ask([user("q")], tools=TOOLS), "reasoning_content", "reasoning")
        result = {"role": "tool", "tool_call_id": "x", "content": "4"}
        await played.ask([user("q"), reply, result, user("again")], tools=TOOLS)

    asyncio.run(agent())
    assert played.text(played.sampler.requests[1].prompt_tokens).endswith(
        f"<think>\n~why\n</think>\n\n{call}<|im_end|>\n<|im_start|>user\n<tool_response>\n4\n</tool_response><|im_end|>\n"
        "<|im_start|>user\nagain<|im_end|>\n<|im_start|>assistant\n<think>\n"
    )


async def tangled(played, order=(0, 1, 2)):
    """Forks, an edit, a summary and `n`. The three middle parts run in this order."""
    start = [user("q"), await played.ask([user("q")])]
    longer = [*start, user("a"), await played.ask([*start, user("a")])]
    parts = [
        lambda: played.ask([*longer, user("b")]),
        lambda: played.ask([*start, user("edited"), longer[-1], user("b")]),
        lambda: played.post([*start, user("fork")], n=2),
    ]
    for index in order:
        await parts[index]()
    await played.ask([user("a summary")])


def test_branches_keep_their_longest_match_and_train_each_sampled_token_once_after_its_own_prompt(chat):
    played = Played(chat)
    asyncio.run(tangled(played))
    sample = played.sample()
    assert [played.text(request.prompt_tokens).count("~") for request in played.sampler.requests] == [
        0,
        1,
        2,
        1,
        1,
        1,
        0,
    ]
    assert [(branch.parent, branch.num_shared_turns) for branch in sample.branches] == [(None, 0), *[(0, 1)] * 3]

    drawn = []
    for request in played.sampler.requests:
        completion = asyncio.run(Scripted(chat, played.sampler.script).sample(request))
        tokens = [*request.prompt_tokens, *completion.tokens]
        drawn += [(tokens[: len(request.prompt_tokens) + at + 1], one) for at, one in enumerate(completion.logprobs)]
    trained = []
    for datum in to_data(sample, step=1):
        tokens = [*datum.prompt_tokens, *datum.response_tokens]
        start = len(datum.prompt_tokens)
        trained += [(tokens[: start + at + 1], datum.sampled_logprobs[at]) for at in np.flatnonzero(datum.mask)]
    assert sorted(trained) == sorted(drawn) and sample.num_sampled_tokens == len(drawn)
    assert latest(played.turns).messages == (user("a summary"),)


@pytest.mark.parametrize("first_thinks", [False, True])
@pytest.mark.parametrize(
    ("last_thinks", "written", "answer"), [(False, "4", "4"), (True, "so</think>4", "4"), (True, "so 4", "")]
)
def test_rewards_read_the_last_reply_in_its_own_calls_thinking_mode(
    tmp_path, first_thinks, last_thinks, written, answer
):
    write_byte_tokenizer(tmp_path, 320, SWITCHING)
    played = Played(ChatFormat(tmp_path), lambda seed: written)

    async def agent():
        first = await played.ask([user("q")], chat_template_kwargs={"enable_thinking": first_thinks})
        return await played.ask([user("q"), first, user("now")], chat_template_kwargs={"enable_thinking": last_thinks})

    got = asyncio.run(agent())["content"] or ""
    assert len(played.sample().turns) == 3
    assert final_text(played.sample()) == got == answer


def test_the_response_holds_the_whole_of_a_tool_call_that_was_demanded(tmp_path):
    write_byte_tokenizer(tmp_path, 320, SWITCHING)
    played = Played(ChatFormat(tmp_path), lambda seed: ' "arguments": {"a": "x", "b": 2}}</tool_call>')
    reply = asyncio.run(played.ask([user("q")], tools=TOOLS, tool_choice="required"))
    (call,) = read_tool_calls(played.sample().response, ["add"], False, False)
    assert call.name == reply["tool_calls"][0]["function"]["name"] == "add"


def test_an_episode_is_one_sample_for_advantages_and_weights_whatever_its_branches(chat):
    forked, plain = Played(chat), Played(chat)
    asyncio.run(tangled(forked))
    asyncio.run(plain.ask([user("q")]))
    group = [Scored(forked.sample(), 1.0, {}), Scored(BLANK, 0.5, {}), Scored(plain.sample(), 0.0, {})]
    batch = make_batch([group], Config(algorithm="grpo"), 900)
    assert batch.owners == [0] * 5 + [2] and batch.minibatches == [batch.trained] == [list(range(6))]
    assert batch.advantages == pytest.approx([1, 0, -1], abs=1e-5)
    assert sum(datum.weights[datum.mask].sum() for datum in batch.data[:5]) == pytest.approx(0.5)
    assert {float(datum.advantages[0]) for datum in batch.data[:5]} == {float(np.float32(batch.advantages[0]))}


def test_the_order_of_arrival_changes_nothing_also_where_tokens_run_out(chat):
    samples = []
    for order in permutations(range(3)):
        played = Played(chat, tokens=120)
        asyncio.run(tangled(played, order))
        samples.append(played.sample())
    assert any(turn.reply.is_cut_off for turn in played.turns)
    assert all(sample == samples[0] for sample in samples)


@pytest.mark.parametrize("detail", ["reasoning", "seed"])
def test_of_replies_that_read_alike_the_one_with_the_same_detail_is_extended(chat, detail):
    played = Played(chat, lambda seed: f"thought {seed}\n</think>\n\nyes")

    async def chain(seed):
        await asyncio.sleep(random.random() / 100)
        reply = await played.ask([user("q")], seed=seed)
        echoed = reply if detail == "reasoning" else {"role": "assistant", "content": "yes"}
        await played.ask([user("q"), echoed, user(f"from {seed}")], seed=seed if detail == "seed" else None)
        return reply["reasoning_content"].strip()

    async def agent():
        return await asyncio.gather(*map(chain, range(4)))

    thoughts = asyncio.run(agent())
    prompts = [played.text(request.prompt_tokens) for request in played.sampler.requests]
    assert len(set(thoughts)) == 4
    for seed, thought in enumerate(thoughts):
        assert any(thought in prompt and f"from {seed}" in prompt for prompt in prompts)
