"""From prompts to scored groups. Each episode moves at its own pace, so rewards and tools run beside sampling."""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from dataclasses import dataclass, replace
from itertools import batched
from threading import Event
from typing import Any

from lockstep.rl.errors import SyncError
from lockstep.rl.pool import CallFailed
from lockstep.rl.protocols import Sampler
from lockstep.rl.rewards.failures import IN_A_STEP, has_timed_out, limit_time_outs, penalize_failures
from lockstep.rl.samples import Completion, DraftCount, Group, Messages, Prompt, Request, Sample, Sampling, Scored
from lockstep.rl.seeds import derive_seed
from lockstep.rl.task.environment import Environment, take_step
from lockstep.rl.task.task import Task

POLL_SECONDS = 0.01  # how long the sampler may keep the driver from an environment's answer
PATIENCE = 0.2  # the seconds between looks at whether to go on waiting for rewards


def blank_sample(prompt: Prompt, seed: int, version: int) -> Sample:
    return Sample(
        prompt=prompt.row.prompt,
        rendered_prompt=prompt.rendered,
        response="",
        label=prompt.row.label,
        metadata=prompt.row.metadata,
        truncated=False,
        prompt_tokens=prompt.tokens,
        response_tokens=(),
        logprobs=(),
        weight_version=version,
        seed=seed,
        source=prompt.row.source,
    )


@dataclass
class _Episode:
    sample: Sample
    environment: Environment | None
    scored: Future[Scored] | None = None


class Rollout:
    """`group_size` episodes for each prompt. A seed comes from `stream`, the prompt's place and the sample's index."""

    def __init__(
        self,
        task: Task,
        prompts: Sequence[Prompt],
        group_size: int,
        sampling: Sampling,
        stream: Sequence[int | str],
        version: int,
        first_place: int = 0,
    ) -> None:
        self.task = task
        self.group_size = group_size
        self.sampling = sampling
        self.drafts = DraftCount()
        self._stop: Event | None = None
        self._timed_out: list[Scored] = []  # the pool's thread appends to it
        self.episodes = [
            _Episode(blank_sample(prompt, derive_seed(*stream, place, index), version), task.environment)
            for place, prompt in enumerate(prompts, first_place)
            for index in range(group_size)
        ]

    def sample(self, sampler: Sampler, stop: Event | None = None) -> None:
        """Draws every turn of every episode. Setting `stop` cancels this, and also the wait in `groups`."""
        self._stop = stop
        ready = list(range(len(self.episodes)))
        num_drawing = 0
        stepping: dict[Future[Any], int] = {}
        while ready or num_drawing or stepping:
            self._check_worth_waiting()
            if ready or num_drawing:
                requests = {key: self._request(key) for key in ready}
                drawn = sampler.advance(requests, self.sampling, POLL_SECONDS if stepping else 1.0)
                num_drawing += len(requests) - len(drawn)
                for key, completion in drawn.items():
                    self.drafts.add(completion)
                    if step := self._add_turn(self.episodes[key], completion):
                        stepping[step] = key
            answered = wait(stepping, 0 if num_drawing else 1.0, FIRST_COMPLETED).done
            keys = {stepping.pop(step): step for step in answered}
            ready = [key for key, step in keys.items() if self._add_observation(self.episodes[key], step)]

    def groups(self) -> list[Group]:
        """Waits for the rewards, and penalizes the samples on which the reward or the environment failed."""
        futures = [episode.scored for episode in self.episodes if episode.scored]
        assert len(futures) == len(self.episodes)
        while wait(futures, PATIENCE).not_done:
            self._check_worth_waiting()
        scored = [future.result() for future in futures]
        return [penalize_failures(group) for group in batched(scored, self.group_size)]

    def _check_worth_waiting(self) -> None:
        """Raises if the run is ending, or is bound to end for its time-outs."""
        if self._stop and self._stop.is_set():
            raise CancelledError
        limit_time_outs(list(self._timed_out), len(self.episodes), self.task.config.reward_max_failures)

    def _finish(self, episode: _Episode, scored: Future[Scored]) -> None:
        def note_time_out(_: object) -> None:
            if has_timed_out(scored.result()):
                self._timed_out.append(scored.result())

        episode.scored = scored
        scored.add_done_callback(note_time_out)

    def _request(self, key: int) -> Request:
        s = self.episodes[key].sample
        return Request(s.prompt_tokens + s.response_tokens, s.seed, self._room(s), key // self.group_size)

    def _room(self, sample: Sample) -> int:
        return self.sampling.max_new_tokens - len(sample.response_tokens)

    def _add_turn(self, episode: _Episode, completion: Completion) -> Future[Any] | None:
        """Returns the environment's step, if one follows."""
        sample = episode.sample
        response = self.task.chat.decode(completion.tokens)
        if completion.weight_version != sample.weight_version:
            raise SyncError(
                f"A sample came from adapter version {completion.weight_version}, not {sample.weight_version}."
            )
        episode.sample = replace(
            sample, response=response, truncated=completion.tokens[-1] not in self.sampling.stop_tokens
        )
        turns = [{"role": "assistant", "content": response}]
        self._append(episode, completion.tokens, completion.logprobs, turns, is_sampled=True)
        if episode.environment and not episode.sample.truncated:
            return self.task.pool.submit(take_step, episode.environment, episode.sample)
        self._finish(episode, self.task.score(episode.sample, episode.environment))
        return None

    def _add_observation(self, episode: _Episode, step: Future[Any]) -> bool:
        """Returns whether the model has another turn."""
        sample = episode.sample
        try:
            episode.environment, messages = step.result()
        except CallFailed as failure:
            failed: Future[Scored] = Future()
            failed.set_result(Scored(sample, None, {}, f"{IN_A_STEP}{failure}"))
            self._finish(episode, failed)
            return False
        if messages:
            tokens = self.task.chat.observation(messages, after=sample.response_tokens[-1])
            num_turns = sum(turn["role"] == "assistant" for turn in sample.turns)
            if len(tokens) < self._room(sample) and num_turns < self.task.config.max_turns:
                self._append(episode, tokens, (0.0,) * len(tokens), messages, is_sampled=False)
                return True
            episode.sample = replace(sample, truncated=True)
        self._finish(episode, self.task.score(episode.sample, episode.environment))
        return False

    def _append(
        self, episode: _Episode, tokens: Sequence[int], logprobs: Sequence[float], turns: Messages, is_sampled: bool
    ) -> None:
        """Tokens are only ever appended: text that was tokenized again could give other tokens than were drawn."""
        s = episode.sample
        s = replace(s, response_tokens=(*s.response_tokens, *tokens), logprobs=(*s.logprobs, *logprobs))
        if episode.environment:
            s = replace(s, turns=(*s.turns, *turns), loss_mask=s.loss_mask + (int(is_sampled),) * len(tokens))
        episode.sample = s
