"""A trainer and a sampler that start at once, for tests of what is built on a `Policy`.

They run a toy model: the next token's logits are a function of the bf16 adapter and of the tokens so far. The trainer
differentiates it and steps with Adam. So a wrong adapter, version, moment or count of updates changes later samples.
"""

import asyncio
import threading
from contextlib import contextmanager
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import torch

from lockstep.rl.chat.stop_strings import finish_reason
from lockstep.rl.chat.tokenizer import Codec
from lockstep.rl.datum import DatumTensors
from lockstep.rl.encoding.encoder import TowerEncoder
from lockstep.rl.errors import RunError
from lockstep.rl.flat_tensors import FlatTensors, split_flat
from lockstep.rl.protocols import Completion, OptimStats, PassOutput, SamplerUsage, TrainerState
from lockstep.rl.seeds import derive_seed

NUM_CONTEXTS = 7  # the model sees the sum of the tokens so far, modulo this
BETAS = (0.9, 0.98)


def logprob_table(adapter, vocab_size, temperature):
    """Return the logprob of each token in each context, from the adapter's bf16 values laid end to end."""
    size = NUM_CONTEXTS * vocab_size
    padded = torch.nn.functional.pad(adapter.float(), (0, -len(adapter) % size))
    logits = padded.view(-1, NUM_CONTEXTS, vocab_size).sum(0)
    return (logits / temperature).log_softmax(-1)


def end_to_end(flat_tensors, names):
    tensors = flat_tensors.tensors()
    return torch.cat([tensors[name].flatten() for name in names])


class FakeSampler:
    """An `rl.protocols.Sampler`, which keeps the requests that it got."""

    def __init__(self, model):
        self.names = list(model.adapter.shapes())
        self.vocab_size = model.checkpoint.geometry.vocab_size
        self.folder = model.checkpoint.folder
        self.requests = []
        self.num_running = 0
        self.episodes = set()  # that have not been ended

    async def sample(self, request, on_tokens=None):
        self.requests.append(request)
        self.episodes |= {request.episode} - {None}
        self.num_running += 1
        try:
            for _ in range(request.seed % 5):  # so that requests end in another order than they came
                await asyncio.sleep(0)
            completion = self._draw(request)
            for index in range(len(completion.tokens) - 1 if on_tokens else 0):
                on_tokens([int(completion.tokens[index])], [float(completion.logprobs[index])])
                await asyncio.sleep(0)
            return completion
        finally:
            self.num_running -= 1

    def end_episode(self, episode):
        self.episodes.discard(episode)

    async def load_adapter(self, adapter):
        assert not self.num_running and not self.episodes
        self.adapter = end_to_end(FlatTensors.joined(adapter.buckets), self.names)
        self.weight_version = adapter.version

    async def release_memory(self):
        assert not self.num_running

    def usage(self):
        return SamplerUsage()

    @cached_property
    def _codec(self):
        return Codec(self.folder)

    def _decode(self, tokens):
        return self._codec.decode(tokens)

    def _draw(self, request):
        params = request.params
        table = logprob_table(self.adapter, self.vocab_size, params.temperature or 1.0).numpy()
        generator = np.random.default_rng([request.seed, len(request.prompt_tokens)])
        earlier = request.prompt_tokens[len(request.prompt_tokens) - request.num_response_tokens :].tolist()
        tokens = []
        logprobs = []
        for _ in range(params.max_new_tokens):
            row = table[((request.prompt_tokens % NUM_CONTEXTS).sum() + sum(tokens)) % NUM_CONTEXTS]
            noise = generator.gumbel(size=self.vocab_size) if params.temperature else 0
            token = int(np.argmax(row + noise))
            tokens.append(token)
            logprobs.append(row[token])
            reason = finish_reason(earlier + tokens, params, self._decode)
            if reason != "length":
                break
        return Completion(np.array(tokens), np.array(logprobs, np.float32), self.weight_version, finish_reason=reason)


class FakeTrainer:
    """A `RemoteTrainer` without a reference policy, entropies or an MTP head.

    Its teacher is the toy model with random values, which its checkpoint and its adapter seed.
    """

    def __init__(self, model):
        to_megatron = model.checkpoint.names.to_megatron
        self.shapes = {to_megatron(name): shape for name, shape in model.adapter.shapes().items()}
        self.vocab_size = model.checkpoint.geometry.vocab_size
        self.teacher = model.teacher
        self.teachers_adapter = None

    def replace_if_lost(self):
        """Forget everything, as new ranks would."""
        self.masters = None
        self.moments = None
        self.teachers_adapter = None

    def logprobs(self, data, temperature, adapter=None):
        values = self.masters.bfloat16() if adapter is None else end_to_end(adapter, self.shapes)
        return [logprobs.numpy() for logprobs in self._score(values, data, temperature)]

    def teacher_logprobs(self, data, temperature):
        adapter = self.teachers_adapter.checksum() if self.teacher.adapter.tensors else ""
        generator = torch.Generator().manual_seed(derive_seed(0, self.teacher.checkpoint.fingerprint(), adapter))
        values = torch.randn(NUM_CONTEXTS * self.vocab_size, generator=generator)
        return [logprobs.numpy() for logprobs in self._score(values, data, temperature)]

    def load_teacher(self, adapter):
        self.teachers_adapter = adapter

    def forward_backward(self, data, loss, options):
        if not options.accumulate:
            self.gradient = torch.zeros_like(self.masters)
        masters = self.masters.clone().requires_grad_()
        scored = self._score(masters.bfloat16(), data, options.temperature)
        total = 0 * masters.sum()
        metrics = {}
        for index in options.backward:
            datum = data[index]
            arrays = {name: torch.from_numpy(values[datum.mask]) for name, values in datum.arrays.items()}
            result = loss(scored[index], DatumTensors(arrays))
            value, named = result if isinstance(result, tuple) else (result, {})
            total = total + value
            for name, number in named.items():
                metrics[name] = metrics.get(name, 0.0) + number.item()
        total.backward()
        self.gradient += masters.grad
        logprobs = {index: scored[index].detach().numpy() for index in [*options.backward, *options.forward_only]}
        return PassOutput(total.item(), metrics, logprobs)

    def optim_step(self, lr):
        if not self.gradient.isfinite().all():
            raise RunError("The gradient is not finite, so the optimizer did not step.")
        self.num_updates += 1
        mean, square = self.moments
        mean = mean.lerp(self.gradient, 1 - BETAS[0])
        square = square.lerp(self.gradient.square(), 1 - BETAS[1])
        self.moments = (mean, square)
        unbiased_mean = mean / (1 - BETAS[0] ** self.num_updates)
        unbiased_square = square / (1 - BETAS[1] ** self.num_updates)
        self.masters = self.masters - lr * unbiased_mean / (unbiased_square.sqrt() + 1e-8)
        return OptimStats(self.gradient.norm().item())

    def begin_transaction(self):
        self.snapshot = self.export_state()

    def end_transaction(self, roll_back):
        if roll_back:
            self.load_state(self.snapshot)

    def export_adapter(self, keys):
        masters = split_flat(self.masters, self.shapes)
        return FlatTensors.of({key: masters[key] for key in keys}, torch.bfloat16)

    def export_state(self):
        moments = tuple(map(self._by_name, self.moments)) if self.num_updates else None
        return TrainerState(self._by_name(self.masters), moments, self.num_updates)

    def load_state(self, state):
        self.masters = end_to_end(state.masters, self.shapes)
        self.num_updates = state.num_updates
        if state.moments:
            self.moments = tuple(end_to_end(moment, self.shapes) for moment in state.moments)
        else:
            self.moments = (torch.zeros_like(self.masters), torch.zeros_like(self.masters))

    def peak_memory(self):
        return 0

    def _by_name(self, values):
        return FlatTensors.of(split_flat(values, self.shapes), torch.float32)

    def _score(self, adapter, data, temperature):
        table = logprob_table(adapter, self.vocab_size, temperature)
        scored = []
        for datum in data:
            contexts = (datum.input_tokens % NUM_CONTEXTS).cumsum()[len(datum.prompt_tokens) - 1 :] % NUM_CONTEXTS
            scored.append(table[contexts[datum.mask], datum.response_tokens[datum.mask]])
        return scored


class LocalEncoder:
    """The real towers in this process, loaded at the first image. It lists the images that it has encoded."""

    def __init__(self, model, device="cpu"):
        self.model = model
        self.device = torch.device(device)
        self.encoded = []
        self._one_call_at_a_time = threading.Lock()

    @cached_property
    def _encoder(self):
        towers = self.model.towers()
        return TowerEncoder(towers.policy, towers.teacher, self.device)

    def encode(self, patches, rows, columns, for_teacher=False):
        with self._one_call_at_a_time:
            self.encoded.append((rows, columns, for_teacher))
            return self._encoder.encode(patches, rows, columns, for_teacher)


def as_workers(trainer, sampler, takes_turns=False, encoder=None):
    """Return what `launch.start.running_workers` yields."""
    return SimpleNamespace(
        trainer=trainer,
        sampler=sampler,
        encoder=encoder,
        takes_turns=takes_turns,
        reservation=SimpleNamespace(num_lost=0),
    )


@contextmanager
def fake_workers(config, model, workload, with_trainer=True, with_sampler=True):
    """Stands in for `launch.start.running_workers`."""
    trainer = FakeTrainer(model) if with_trainer else None
    sampler = FakeSampler(model) if with_sampler else None
    yield as_workers(trainer, sampler, encoder=LocalEncoder(model))
