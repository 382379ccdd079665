"""A `Policy` over hosted engines, with the few verbs that the engines' tests share."""

import asyncio
from dataclasses import dataclass, replace

import numpy as np
import torch

from lockstep.rl.algorithms.losses import PolicyLoss
from lockstep.rl.chat.tokenizer import Codec
from lockstep.rl.config import SamplingConfig
from lockstep.rl.datum import Datum
from lockstep.rl.exactness import Check
from lockstep.rl.flat_tensors import FlatTensors
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.peft_format import Adapter
from lockstep.rl.policy import Policy
from lockstep.rl.protocols import Request, SamplingParams, TrainerState
from lockstep.rl.task.model import PolicyModel
from lockstep.rl.task.teacher import Teacher
from tests.hosts import as_sampler
from tests.models import random_adapter

TEMPERATURE = 0.7
PARAMS = SamplingParams(max_new_tokens=12, temperature=TEMPERATURE, stop_tokens=())
LOSS = PolicyLoss()


@dataclass(frozen=True)
class Update:
    """What one optimizer step reports."""

    loss: float
    metrics: dict
    check: Check | None
    grad_norm: float
    mtp_loss: float | None


class IdleSampler:
    """Takes adapters and draws nothing, for the tests that need only a trainer."""

    async def load_adapter(self, adapter):
        pass


class HostedPolicy(Policy):
    """Its reference is the bare model. It starts with the adapter that the trainer has; `restart` gives it another."""

    def __init__(
        self,
        spec,
        trainer,
        server=None,
        speculates=False,
        max_staleness=0,
        takes_turns=False,
        teacher=None,
        encoder=None,
    ):
        self.spec = spec
        self.trainer = trainer
        self.server = server
        self.sampler = as_sampler(server) if server else IdleSampler()
        model = PolicyModel(Checkpoint(spec.folder), spec.adapter, given={}, teacher=teacher)
        config = SamplingConfig(temperature=TEMPERATURE)
        super().__init__(
            model,
            trainer,
            self.sampler,
            config,
            speculates=speculates,
            max_staleness=max_staleness,
            takes_turns=takes_turns,
            encoder=encoder,
        )

    def restart(self, adapter, version=0):
        self.load_state(TrainerState(FlatTensors.of(adapter, torch.float32)), version)

    def load_into_sampler(self, update):
        """Give the sampler an adapter without the policy's knowledge."""
        self.background.run(self.sampler.load_adapter(update))

    def draw(self, requests):
        async def draw_together():
            async with self.serving() as sampler:
                return await asyncio.gather(*map(sampler.sample, requests))

        return self.background.run(draw_together())

    def draw_streamed(self, requests):
        """Return completions whose streams came in several pieces, and held the start of their tokens and logprobs."""
        streams = [[] for _ in requests]

        async def draw_one(request, pieces):
            async with self.serving() as sampler:
                return await sampler.sample(request, lambda *piece: pieces.append(list(zip(*piece, strict=True))))

        async def draw_together():
            return await asyncio.gather(*map(draw_one, requests, streams))

        completions = self.background.run(draw_together())
        for pieces, completion in zip(streams, completions, strict=True):
            streamed = [pair for piece in pieces for pair in piece]
            whole = list(zip(completion.tokens.tolist(), completion.logprobs.tolist(), strict=True))
            assert len(pieces) > 1
            assert streamed == whole[: len(streamed)]
        return completions

    def draw_and_cancel(self, requests):
        """Cancel all other requests as soon as one has ended. Return how many were cancelled."""

        async def cancel_after_the_first():
            async with self.serving() as sampler:
                tasks = [asyncio.create_task(sampler.sample(request)) for request in requests]
                _, running = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in running:
                    task.cancel()
                await asyncio.gather(*running, return_exceptions=True)
            return len(running)

        return self.background.run(cancel_after_the_first())

    def draw_checked(self, requests):
        """Return completions that the trainer's backpropagated pass has confirmed to the bit. There is no sync."""
        completions = self.draw(requests)
        data = as_data(requests, completions)
        temperatures = [request.params.temperature for request in requests]
        for temperature in set(temperatures):
            chosen = [datum for datum, own in zip(data, temperatures, strict=True) if own == temperature]
            check = self.forward_backward(chosen, LOSS, temperature=temperature).check
            assert (check.failure, check.max_difference) == (None, 0)
        assert self.optim_step(0.0, sync=False).grad_norm > 0
        return completions

    def on_policy(self, pairs, advantages):
        """Return data with the trainer's own logprobs and GRPO's weights, from prompts and responses."""
        data = [
            Datum(prompt, response, advantages=advantage, weights=1 / (len(pairs) * len(response)))
            for (prompt, response), advantage in zip(pairs, advantages, strict=True)
        ]
        return self.as_if_sampled(data)

    def as_if_sampled(self, data):
        scored = zip(data, self.logprobs(data), strict=True)
        return [datum.with_arrays(sampled_logprobs=logprobs) for datum, logprobs in scored]

    def train(self, data, lr, loss=LOSS, check=True):
        """Take one step on the data that have a gradient, and sync."""
        only = [index for index, datum in enumerate(data) if loss.has_gradient(datum.advantages[0])]
        (update,) = self.train_minibatches(data, [only], lr, loss, check)
        return update

    def train_minibatches(self, data, minibatches, lr, loss=LOSS, check=True):
        """Take one step for each minibatch, as the loop does, and sync."""
        if loss.kl_coef:
            references = zip(data, self.logprobs(data, reference=True), strict=True)
            data = [datum.with_arrays(reference_logprobs=logprobs) for datum, logprobs in references]
        updates = []
        with self.transaction(len(minibatches)):
            for minibatch in minibatches:
                result = self.forward_backward(
                    data, loss, only=minibatch, check=check and not updates, entropies=loss.entropy_coef > 0
                )
                stats = self.optim_step(lr, sync=False)
                updates.append(Update(result.loss, result.metrics, result.check, stats.grad_norm, stats.mtp_loss))
        self.sync()
        return updates


def as_teacher(spec, student, seed=5):
    """Return the `Teacher` that has a random adapter of this spec, and the student's spec with that teacher."""
    adapter = Adapter(spec.adapter, random_adapter(spec, seed))
    teacher = Teacher("teacher", Checkpoint(spec.folder), adapter, shares_base=spec.folder == student.folder)
    return teacher, replace(student, teacher=spec)


def request_for(prompt, seed, **params):
    return Request(np.array(prompt), replace(PARAMS, **params), seed)


def with_params(requests, **params):
    return [replace(request, params=replace(request.params, **params)) for request in requests]


def with_stop_string(request, free, folder, length):
    """Return the request with the shortest stop string that ends the completion `free` at or soon after `length`.

    The string is the text of several tokens. Also return the bits that the request should then draw.
    """
    decode = Codec(folder).decode
    tokens = free.tokens.tolist()
    for end in range(length, len(tokens) + 1):
        text = decode(tokens[:end])
        endings = (text[-size:] for size in range(2, len(text) + 1))
        earlier = [decode(tokens[:count]) for count in range(end)]
        if stop := next((one for one in endings if not any(one in other for other in earlier)), None):
            (stopping,) = with_params([request], stop=("never drawn", stop))
            return stopping, (tuple(tokens[:end]), free.logprobs[:end].tobytes())
    raise AssertionError("the completion's last tokens have no text")


def as_data(requests, completions):
    return [
        Datum(
            request.prompt_tokens,
            drawn.tokens,
            images=request.images,
            sampled_logprobs=drawn.logprobs,
            advantages=1.0,
            weights=1.0,
        )
        for request, drawn in zip(requests, completions, strict=True)
    ]


def tokens_of(completions):
    return [tuple(completion.tokens.tolist()) for completion in completions]


def bits_of(completions):
    """Return each completion's tokens and the bytes of its logprobs."""
    return [(tuple(completion.tokens.tolist()), completion.logprobs.tobytes()) for completion in completions]


def with_flipped_bit(data, index, position=0):
    """Return the data with the last bit of one sampled logprob flipped."""
    logprobs = data[index].sampled_logprobs.copy()
    logprobs.view(np.int32)[position] ^= 1
    return [*data[:index], data[index].with_arrays(sampled_logprobs=logprobs), *data[index + 1 :]]


def with_mask(datum, mask):
    return Datum(datum.prompt_tokens, datum.response_tokens, mask=mask, images=datum.images, **datum.arrays)


def fingerprint(state):
    """Return what is equal for two `TrainerState`s only if all their bytes are."""
    checksums = [tensors.checksum() for tensors in (state.masters, *(state.moments or ()))]
    return state.num_updates, state.num_mtp_updates, checksums
