"""How an episode answers its calls: repeats, retries, parameters and limits."""

import asyncio
import json
from dataclasses import replace

import pytest

from lockstep.rl.protocols import SamplingParams
from lockstep.rl.sampling.agent.branches import latest, num_prefilled_again
from tests.rl.agent.played import CALLING, TOOLS, Played, user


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
