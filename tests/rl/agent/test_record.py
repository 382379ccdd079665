"""What an episode's calls become: their tokens, branches and seeds. They go through the real app, in this process."""

import asyncio
import json
import random
from dataclasses import replace
from itertools import permutations

import httpx
import numpy as np
import pytest

from lockstep.rl.algorithms.batch import make_batch, to_data
from lockstep.rl.chat.byte_tokenizer import CHATML, write_byte_tokenizer
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.chat.stop_strings import finish_reason
from lockstep.rl.chat.tool_calls import read_tool_calls
from lockstep.rl.config import AgentConfig, Config
from lockstep.rl.endpoint.app import create_app
from lockstep.rl.endpoint.limits import Limits
from lockstep.rl.protocols import Completion, SamplingParams
from lockstep.rl.rewards.text import final_text
from lockstep.rl.samples import Prompt, Row, Scored
from lockstep.rl.sampling.agent.branches import as_sample, latest, longest, num_prefilled_again
from lockstep.rl.sampling.agent.record import Record, Rules
from lockstep.rl.sampling.episodes import blank_sample

HIDDEN = 300  # an id without text, which tokenizing a reply again would lose
THINKING = CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
SWITCHING = THINKING.replace("<think>\n", "<think>\n{% if enable_thinking is false %}\n\n</think>\n\n{% endif %}")
CALLING = 'why\n</think>\n\n Adding. <tool_call>{"name":"add",  "arguments":{"b":2.0,"a":"é"}}</tool_call>'
BLANK = blank_sample(Prompt(Row("q", None, {}, "row"), "q", (1,)), seed=5, weight_version=0)


def user(text):
    return {"role": "user", "content": text}


class Scripted:
    """A sampler that says `script(seed)`, with a hidden token first, and whose logprobs tell its requests apart."""

    def __init__(self, chat, script):
        self.chat = chat
        self.script = script
        self.requests = []
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    async def sample(self, request):
        self.requests.append(request)
        await self.may_answer.wait()
        tokens = []
        for token in [HIDDEN, *self.chat.encode(self.script(request.seed)), self.chat.stop_tokens[-1]]:
            tokens.append(token)
            reason = finish_reason(tokens, request.params, self.chat.codec.decode)
            if reason != "length" or len(tokens) == request.params.max_new_tokens:
                break
        logprobs = -np.random.default_rng(request.seed).random(len(tokens), np.float32)
        return Completion(np.array(tokens), logprobs, 0, finish_reason=reason)


class Played:
    """One episode's endpoint."""

    def __init__(self, chat, script=lambda seed: f"hm\n</think>\n\nsaid {seed % 10**6}", tokens=900, **settings):
        self.chat = chat
        self.sampler = Scripted(chat, script)
        params = SamplingParams(tokens, 0.7, chat.stop_tokens)
        rules = Rules(chat, params, 4000, settings.pop("max_turns", 8), AgentConfig(**settings))
        self.record = Record(rules, self.sampler, BLANK.seed, group=0, weight_version=0)
        transport = httpx.ASGITransport(create_app({"key": self.record}.get, Limits()))
        self.client = httpx.AsyncClient(transport=transport, headers={"Authorization": "Bearer key"})

    async def post(self, messages, **body):
        body = {"model": "gpt-4o", "messages": messages, **body}
        return (await self.client.post("http://127.0.0.1/v1/chat/completions", json=body)).json()

    async def ask(self, messages, **body):
        answer = await self.post(messages, **body)
        assert "error" not in answer, answer
        return answer["choices"][0]["message"]

    async def give_up(self, messages, **body):
        """Make a call and leave, as a client does at its time-out. The sampler is held."""
        self.sampler.may_answer.clear()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(self.post(messages, **body), 0.1)
        await asyncio.sleep(0.01)

    @property
    def turns(self):
        return self.record.tree.delivered

    def sample(self):
        return as_sample(BLANK, self.turns, longest(self.turns), self.chat)

    def text(self, tokens):
        return "".join("~" if token == HIDDEN else self.chat.codec.decode([token]) for token in tokens)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    write_byte_tokenizer(folder, 320, THINKING)
    return ChatFormat(folder)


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


@pytest.mark.parametrize(("redraws", "num_replies"), [(False, 2), (True, 4)])
def test_identical_calls_share_a_reply_only_while_they_overlap_and_are_not_redrawn(chat, redraws, num_replies):
    played = Played(chat, agent_redraws=redraws)

    async def agent():
        played.sampler.may_answer.clear()
        together = asyncio.gather(*(played.ask([user("q")]) for _ in range(3)))
        async with asyncio.timeout(20):
            while len(played.sampler.requests) + played.record.num_repeated_calls < 3:
                await asyncio.sleep(0.001)
        played.sampler.may_answer.set()
        return [*await together, await played.ask([user("q")])]

    assert len({json.dumps(reply) for reply in asyncio.run(agent())}) == num_replies
    assert len(played.sampler.requests) == len(played.turns) == 4 - played.record.num_repeated_calls == num_replies


def test_calls_with_other_settings_of_the_agents_are_not_identical(chat):
    settings = [{}, {"temperature": 1.5}, {"top_p": 0.5}, {"top_k": 3}, {"model": "other"}]
    assert len({asyncio.run(Played(chat).ask([user("q")], **one))["content"] for one in settings}) == 5


def test_repeats_in_turn_differ_the_same_way_every_time_and_the_last_is_scored(chat):
    async def agent(played):
        return [(await played.ask([user(text)]))["content"] for text in "ABA"]

    played = Played(chat)
    replies = asyncio.run(agent(played))
    assert len(set(replies)) == 3 and replies == asyncio.run(agent(Played(chat)))
    assert latest(played.turns).reply.message["content"] == replies[-1]


def test_of_repeats_that_read_alike_the_latest_is_extended(chat):
    played = Played(chat, lambda seed: f"thought {seed}\n</think>\n\nyes")

    async def agent():
        for _ in range(4):
            messages = [user("q")]
            for _ in range(3):
                await played.ask(messages)
                messages += [{"role": "assistant", "content": "yes"}, user("more")]

    asyncio.run(agent())
    turns = played.turns
    assert [turn.path() for turn in turns[2::3]] == [turns[start : start + 3] for start in range(0, 12, 3)]


@pytest.mark.parametrize(("redraws", "pause", "n"), [(False, 0, 1), (False, 0.02, 2), (True, 0, 2), (True, 0.02, 1)])
def test_a_retry_after_a_time_out_gets_the_first_draw_and_leaves_the_record_of_one_call(chat, redraws, pause, n):
    patient, hasty = Played(chat), Played(chat, agent_redraws=redraws)

    async def agent():
        await hasty.give_up([user("q")], n=n)
        asyncio.get_running_loop().call_later(0.02 - pause, hasty.sampler.may_answer.set)
        await asyncio.sleep(pause)
        assert not hasty.turns
        assert await hasty.ask([user("q")], n=n) == await patient.ask([user("q")], n=n)

    asyncio.run(agent())
    assert len(hasty.sampler.requests) == n and hasty.sample() == patient.sample()


def test_a_reply_that_nobody_got_is_neither_trained_nor_extended(chat):
    played = Played(chat, lambda seed: "</think>yes")

    async def agent():
        await played.give_up([user("q")])
        played.sampler.may_answer.set()
        await asyncio.sleep(0.01)
        await played.ask([user("q"), {"role": "assistant", "content": "yes"}, user("more")])

    asyncio.run(agent())
    assert [turn.parent for turn in played.turns] == [None]


def test_a_loop_of_retries_ends_and_an_abandoned_draw_does_not_stop_the_clock(chat):
    played = Played(chat, agent_max_calls=2)

    async def agent():
        for _ in range(2):
            await played.give_up([user("q")])
        before = played.record.agents_seconds
        await asyncio.sleep(0.02)
        assert played.record.agents_seconds > before and not played.record.must_end.is_set()
        assert (await played.post([user("q")]))["error"]["code"] == "episode_ended"
        await played.record.close()

    asyncio.run(agent())
    assert played.record.has_too_many_calls and not played.turns


def test_a_reply_that_cannot_be_read_fails_only_its_call(chat):
    played = Played(chat, lambda seed: CALLING)
    endless = {"type": "function", "function": {"name": "add", "strict": True, "parameters": {"$ref": "#"}}}

    async def agent():
        assert (await played.post([user("q")], tools=[endless]))["error"]["param"] == "tools"
        await played.ask([user("q")], tools=TOOLS)

    asyncio.run(agent())
    assert (len(played.sampler.requests), len(played.turns)) == (2, 1)
    assert played.record.error is None and not played.record.must_end.is_set()


@pytest.mark.parametrize(
    ("first", "second", "flag"),
    [(1, 1000, "--max-new-tokens 900"), (5000, 0, "Raise --max-prompt-tokens"), (70000, 0, "Raise --max-prompt")],
)
def test_the_context_error_names_the_runs_setting(chat, first, second, flag):
    played = Played(chat)

    async def agent():
        messages = [user("q" * first)]
        if second:
            messages += [await played.ask(messages), user("q" * second)]
        return (await played.post(messages))["error"]

    error = asyncio.run(agent())
    assert error["code"] == "context_length_exceeded" and error["message"].startswith("This model's maximum context")
    assert flag in error["message"] and "max_tokens" not in error["message"]


def test_the_run_sets_the_temperature_and_the_agent_its_length_and_stops(chat):
    played = Played(chat)
    asyncio.run(played.ask([user("q")], temperature=0, top_p=0.5, max_tokens=5, stop=["x"], seed=3))
    asyncio.run(played.ask([user("q")], max_tokens=10**6))
    first, second = played.sampler.requests
    assert first.params == SamplingParams(5, 0.7, chat.stop_tokens, stop=("x",)) and first.seed != 3
    assert second.params == replace(first.params, max_new_tokens=900, stop=())


@pytest.mark.parametrize(
    ("limit", "code"), [({"tokens": 100}, "context_length_exceeded"), ({"max_turns": 2}, "max_turns_exceeded")]
)
def test_a_branch_beyond_its_tokens_or_turns_is_refused_and_another_goes_on(chat, limit, code):
    played = Played(chat, **limit)

    async def agent():
        messages = [user("q")]
        for _ in range(2):
            messages += [await played.ask(messages), user("more")]
        assert (await played.post(messages))["error"]["code"] == code
        await played.ask([user("a summary")])

    asyncio.run(agent())
    assert len(played.record.overruns) == played.record.num_refusals == 1 and len(played.turns) == 3


def test_a_call_tokenizes_only_its_new_messages_and_dropped_tokens_are_counted(chat, monkeypatch):
    played = Played(chat, max_turns=20, tokens=3000)
    lengths = []
    encode = chat.codec.encode
    monkeypatch.setattr(chat.codec, "encode", lambda text, **more: lengths.append(len(text)) or encode(text, **more))

    async def agent():
        messages = [user("q")]
        for _ in range(20):
            messages += [await played.ask(messages), user("more")]

    asyncio.run(agent())
    assert max(lengths) < 100 and len(played.sampler.requests[-1].prompt_tokens) > 1000
    first, second, *_ = played.turns
    assert (num_prefilled_again(first), num_prefilled_again(second)) == (0, len(first.tokens()) - 1)
    second.reply = replace(second.reply, completion=replace(second.completion, num_cached_tokens=len(first.tokens())))
    assert num_prefilled_again(second) == 0
