"""Plays a rollout's episodes with the user's agent, behind one endpoint on which each has its own key."""

import asyncio
import logging
import re
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from lockstep.rl.agent.task import MODEL, AgentTask, openai_messages
from lockstep.rl.endpoint.app import create_app
from lockstep.rl.endpoint.errors import BEYOND_TOKENS
from lockstep.rl.endpoint.limits import IMAGE_REQUEST_BYTES, Limits
from lockstep.rl.endpoint.server import listen, serving
from lockstep.rl.images.image import Image
from lockstep.rl.images.parts import map_images
from lockstep.rl.protocols import Sampler, SamplingParams
from lockstep.rl.rewards.failures import IN_THE_AGENT
from lockstep.rl.rewards.results import Result
from lockstep.rl.samples import Trace
from lockstep.rl.sampling.agent.branches import as_sample, latest, longest, num_prefilled_again
from lockstep.rl.sampling.agent.record import BEYOND_TURNS, Record, RefusalKind, Rules
from lockstep.rl.sampling.agent.turns import Turn
from lockstep.rl.sampling.episodes import Episode
from lockstep.rl.task.task import Task

log = logging.getLogger(__name__)

LEAST_WORKERS = 64  # by default, so that a small step does not slow an evaluation
TICK = 0.05  # the fewest seconds between looks at an episode's clock
# Which call met a limit on open requests or on waiting would depend on timing. An episode has its own limits.
LIMITS = Limits(IMAGE_REQUEST_BYTES, max_open_requests=10**9, client_timeout=10**6)
STATUS_400 = re.compile(r"(?<!line )\b400\b")  # in any client's error, and not in a traceback's frames
NO_CALL = "it ended without a reply from the model. Does its client use task.base_url and task.api_key?"
ONLY_REFUSALS = "it ended without a reply from the model. A call of its was refused: {}"
REFUSED = "A call of the agent was refused, and rollout/refused_calls counts such calls: {}"
NO_REWARD = "it returned None. Have it return a reward, or pass --reward to score its last reply."
REPEATED = (
    "The agent made identical calls at the same time, and they got the same reply. For other replies it can pass `n` "
    "or a `seed`, or you can pass --agent-redraws. Whether such calls overlap depends on timing, so the run may not "
    "repeat."
)
OUT_OF_TOKENS = (
    "An episode of the agent ran out of tokens. --max-new-tokens {:,} covers a whole conversation from its first reply "
    "on, with all later replies and tool results, and the context of {:,} adds --max-prompt-tokens for what comes "
    "before. Raise them unless rollout/truncated_ratio stays low."
)

_warned: set[str | RefusalKind] = set()


@asynccontextmanager
async def agent_player(task: Task, params: SamplingParams) -> AsyncIterator["AgentPlayer"]:
    """Run an endpoint on a free loopback port."""
    records: dict[str | None, Record] = {}
    app = create_app(records.get, LIMITS)
    async with serving(app, listen()) as base_url:
        yield AgentPlayer(task, params, base_url, records)


class AgentPlayer:
    def __init__(self, task: Task, params: SamplingParams, base_url: str, records: dict[str | None, Record]) -> None:
        """`records` are those that the endpoint answers for, by their keys."""
        assert task.agent is not None
        config = task.config
        self._agent = task.agent
        self._config = config
        self._rules = Rules(task.chat, params, task.context, config.max_turns, config)
        self._may_return_none = bool(task.rewards.names) or config.has_teacher
        self._base_url = base_url
        self._records = records
        num_in_a_step = config.prompts_per_step * config.samples_per_prompt
        self._workers = asyncio.Semaphore(config.agent_workers or max(num_in_a_step, LEAST_WORKERS))

    async def play(self, episode: Episode, sampler: Sampler) -> Episode:
        """Run the agent to its end. Only an error of the sampler is raised."""
        sample = episode.sample
        key = f"sk-{secrets.token_hex(24)}"
        rules = self._rules
        if tools := sample.metadata.get("tools"):  # the row's, which go before --tools
            rules = replace(rules, chat=rules.chat.with_options(rules.chat.thinking_options, tools))
        async with self._workers:
            messages = openai_messages(sample.prompt)
            metadata = map_images(sample.metadata, Image.to_data_url)
            task = AgentTask(self._base_url, key, MODEL, messages, sample.label, metadata, sample.seed)
            record = Record(rules, sampler, sample.seed, episode.group, sample.weight_version)
            self._records[key] = record
            running = asyncio.create_task(self._agent.run(task))
            try:
                result = await self._result(running, record)
            finally:
                del self._records[key]
                running.cancel()
                await record.close()
                sampler.end_episode(sample.seed)
                await asyncio.wait([running])
        _warn_about(record, rules)
        if result == Result(None) and not self._may_return_none:
            result = Result(None, failure=NO_REWARD)
        _conclude(episode, record, result)
        return episode

    async def _result(self, running: asyncio.Task[Result], record: Record) -> Result:
        """Wait until the agent ends, or has to be stopped. The time in which it waits for the model is not counted."""
        timeout = self._config.agent_timeout
        must_end = asyncio.create_task(record.must_end.wait())
        try:
            while not (running.done() or must_end.done()) and (seconds := timeout - record.agents_seconds) > 0:
                await asyncio.wait([running, must_end], timeout=max(seconds, TICK), return_when=asyncio.FIRST_COMPLETED)
        finally:
            must_end.cancel()
        if record.error:
            raise record.error
        if record.has_too_many_calls:
            limit = self._config.agent_max_calls
            return Result(None, failure=f"it made more than --agent-max-calls {limit} calls, counting retries")
        return running.result() if running.done() else Result(None, failure=f"timed out after {timeout:g} s")


def _conclude(episode: Episode, record: Record, result: Result) -> None:
    """Put the record, and the agent's reward or failure, into the episode."""
    # Which of its calls came before the one too many depends on timing, so such an episode keeps none.
    turns = [] if record.has_too_many_calls else record.tree.delivered
    num_refusals = 0 if record.has_too_many_calls else record.num_refusals
    overruns = [] if record.has_too_many_calls else record.overruns
    failure = result.failure
    if not (failure or turns):
        failure = ONLY_REFUSALS.format(min(record.refusals.values())) if record.refusals else NO_CALL
    sample = replace(episode.sample, trace=Trace(), truncated=bool(overruns))
    if turns:
        is_left_to_rewards = failure is None and result.reward is None
        main = latest(turns) if is_left_to_rewards else longest(turns)
        assert main.reply is not None
        # The rewards score the last reply. An agent that got it after a refusal has recovered, as by summarizing.
        is_refused = any(event > main.draw.asked_at for event in overruns) if is_left_to_rewards else bool(overruns)
        sample = replace(as_sample(sample, turns, main, record.chat), truncated=is_refused or main.reply.is_cut_off)
    assert sample.trace is not None
    has_overrun = failure is not None and _is_due_to_overrun(failure, turns, overruns)
    trace = replace(sample.trace, num_refused_calls=num_refusals, has_overrun=has_overrun)
    episode.sample = replace(sample, trace=trace)
    episode.completions = [turn.completion for turn in turns]
    episode.failure = failure and f"{IN_THE_AGENT}{failure}"
    episode.result = None if result.reward is None else result
    episode.num_repeated_calls = record.num_repeated_calls
    episode.num_prefilled_again = sum(map(num_prefilled_again, turns))


def _is_due_to_overrun(failure: str, turns: Sequence[Turn], overruns: Sequence[int]) -> bool:
    """An agent that got a reply after its last refusal has recovered from it, and failed for another reason.

    Of parallel calls, one may be answered after another was refused. The failure then names the refusal's status.
    """
    if not (turns and overruns):
        return False
    has_gone_on = max(turn.draw.asked_at for turn in turns) > max(overruns)
    return not has_gone_on or STATUS_400.search(failure) is not None


def _warn_about(record: Record, rules: Rules) -> None:
    """An agent may catch any error, and its user would never learn of it."""
    if record.num_repeated_calls:
        _warn_once(REPEATED)
    is_out_of_tokens = any(turn.reply and turn.reply.is_cut_off for turn in record.tree.delivered)
    for kind, message in record.refusals.items():
        if kind.code == BEYOND_TOKENS:
            is_out_of_tokens = True
        elif kind.code != BEYOND_TURNS:
            _warn_once(REFUSED.format(message), kind)
    if is_out_of_tokens:
        _warn_once(OUT_OF_TOKENS.format(rules.params.max_new_tokens, rules.context))


def _warn_once(message: str, kind: RefusalKind | None = None) -> None:
    if (kind or message) not in _warned:
        _warned.add(kind or message)
        log.warning(message)
