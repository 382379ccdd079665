"""A model and its adapter on both engines. Training and evaluation are programs over this object."""

import math
import operator
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from lockstep.rl.config import SamplingConfig
from lockstep.rl.datum import Datum, Loss
from lockstep.rl.datum_checks import check_data, check_lengths, largest_token
from lockstep.rl.encoding.cache import Embeddings, SeeingSampler
from lockstep.rl.errors import RunError, UserError, WorkerLost
from lockstep.rl.event_loop import BackgroundLoop
from lockstep.rl.exactness import Check, compare_logprobs, indices_to_check
from lockstep.rl.flat_tensors import AdapterUpdate, FlatTensors
from lockstep.rl.protocols import Encoder, OptimStats, PassOptions, Sampler, SamplerUsage, Trainer, TrainerState
from lockstep.rl.sync.service import AdapterLoader, gather_adapter
from lockstep.rl.task.model import PolicyModel
from lockstep.rl.vision.layout import by_token, find_spans
from lockstep.rl.vision.records import FIRST_IMAGE_TOKEN, ImageKey

type Serving = AbstractAsyncContextManager[Sampler]


@dataclass(frozen=True)
class ForwardBackwardResult:
    loss: float  # summed over the data
    metrics: Mapping[str, float]  # the loss's named numbers, summed likewise
    check: Check | None  # None if no logprob was checked


@dataclass
class _TrainerStatus:
    """What the policy knows of its trainer since the last `load_state`."""

    has_gradients: bool = False
    failed_check: Check | None = None  # of the data behind the last gradients
    num_unsynced_steps: int = 0
    is_consistent: bool = True  # no transaction is under way or was left half done
    has_reference: bool = False
    has_teachers_adapter: bool = False


class Policy:
    """The verbs of training, over engines that are running. It knows of no data set and no reward.

    `weight_version` counts the syncs. The sampler can still draw under the `max_staleness` versions before it.
    If the engines take turns with their memory, a pass waits for the requests that are running, and new ones for it.
    A policy without a trainer can only sample, and one without a sampler can do all else. Images need an `encoder`.
    Call `reset` or `load_state` first.
    """

    def __init__(
        self,
        model: PolicyModel,
        trainer: Trainer | None,
        sampler: Sampler | None,
        config: SamplingConfig,
        *,
        speculates: bool = False,
        max_staleness: int = 0,
        takes_turns: bool = False,
        encoder: Encoder | None = None,
    ) -> None:
        self.model = model
        self.weight_version = 0
        self.background = BackgroundLoop()  # every coroutine that samples runs on it
        self._optional_trainer = trainer
        self._sampler = sampler
        self._embeddings = Embeddings(encoder, model.towers)
        self._optional_loader = None if sampler is None else AdapterLoader(SeeingSampler(sampler, self._embeddings))
        self._config = config
        self._names = model.checkpoint.names
        self._served = model.adapter.served(speculates)
        self._max_staleness = max_staleness
        self._takes_turns = takes_turns
        self._is_open = True
        self._versions: dict[int, AdapterUpdate] = {}
        self._status = _TrainerStatus()

    def serving(self, weight_version: int | None = None) -> Serving:
        """Hold the sampler at one version of the adapter, by default the present one, for a block of requests."""
        return self._loader.serving(self._versions[self.weight_version if weight_version is None else weight_version])

    def logprobs(
        self, data: Sequence[Datum], *, temperature: float | None = None, reference: bool = False, teacher: bool = False
    ) -> list[Tensor]:
        """Return each datum's logprobs, with a value for each response token and 0 where it is masked.

        With `reference` they are those of the policy as it started, before any step. With `teacher` they are the
        teacher's.
        """
        self._check_data(data)
        if teacher and reference:
            raise UserError("logprobs takes either reference=True or teacher=True. Call it once for each.")
        if teacher:
            data = self._for_teacher(data)
        temperature = self._temperature(temperature)
        data = self._encoded(data, for_teacher=teacher)
        with self.trainers_turn():
            if teacher:
                self._load_teacher()
                scored = self._trainer.teacher_logprobs(data, temperature)
            elif reference:
                self._load_reference()
                scored = self._trainer.reference_logprobs(data, temperature)
            else:
                scored = self._trainer.logprobs(data, temperature)
        return [_unmasked(datum, values) for datum, values in zip(data, scored, strict=True)]

    def forward_backward(
        self,
        data: Sequence[Datum],
        loss: Loss,
        *,
        only: Sequence[int] | None = None,
        check: bool = True,
        temperature: float | None = None,
        entropies: bool = False,
    ) -> ForwardBackwardResult:
        """Add the gradients of the summed losses to those since the last step. An error discards them all.

        `only` names the indices of the data to backpropagate. With `check`, the `sampled_logprobs` of all data are
        compared with the trainer's, and a difference makes `optim_step` refuse. `entropies` gives the loss
        `datum.entropies`.
        """
        accumulate = self._status.has_gradients
        self._status.has_gradients = False  # they are incomplete until the call returns
        if not accumulate:
            self._status.failed_check = None

        self._check_data(data)
        backward = list(range(len(data)) if only is None else map(operator.index, only))
        if len(set(backward)) < len(backward) or not set(backward) <= set(range(len(data))):
            raise UserError(f"`only` must hold distinct indices below {len(data)}, not {only!r:.100}.")
        checked = indices_to_check(data) if check else []
        trains_mtp = bool(self.model.adapter.mtp.modules) and not self._status.num_unsynced_steps
        scored = range(len(data)) if trains_mtp else checked
        options = PassOptions(
            backward=backward,
            forward_only=sorted(set(scored) - set(backward)),
            temperature=self._temperature(temperature),
            accumulate=accumulate,
            with_entropies=entropies,
            trains_mtp=trains_mtp,
        )

        encoded = self._encoded(data, only={*backward, *scored})
        with self.trainers_turn():
            output = self._trainer.forward_backward(encoded, loss, options)
        comparison = compare_logprobs(data, {index: output.logprobs[index] for index in checked}) if checked else None
        if comparison and comparison.failure:
            self._status.failed_check = comparison
        self._status.has_gradients = True
        return ForwardBackwardResult(output.loss, output.metrics, comparison)

    def check_stale(
        self, data: Sequence[Datum], weight_version: int, only: Sequence[int], names: Sequence[str] = ()
    ) -> Check:
        """Check the `sampled_logprobs` of some data in a forward pass under the version that drew them.

        A difference raises, and calls the datum by its entry in `names`, if there are any.
        """
        adapter = None  # the trainer's own
        if weight_version != self.weight_version or self._status.num_unsynced_steps:
            adapter = FlatTensors.joined(self._versions[weight_version].buckets).renamed(self._names.to_megatron)
        chosen = self._encoded([data[index] for index in only])
        with self.trainers_turn():
            scored = self._trainer.logprobs(chosen, self._config.temperature, adapter)
        comparison = compare_logprobs(data, dict(zip(only, scored, strict=True)), names)
        comparison.raise_if_failed()
        return comparison

    def optim_step(self, lr: float, *, sync: bool = True) -> OptimStats:
        """Take one step of Adam, and send the adapter to the sampler. After a failed check it refuses instead.

        Either way the gradients are used up.
        """
        self._require_open()
        if not 0 <= lr < math.inf:
            raise UserError(f"lr must be at least 0, not {lr}.")
        has_gradients = self._status.has_gradients
        self._status.has_gradients = False
        if self._status.failed_check:
            self._status.failed_check.raise_if_failed()
        if not has_gradients:
            raise UserError("optim_step has no gradients to apply. Call forward_backward first.")
        stats = self._trainer.optim_step(lr)
        self._status.num_unsynced_steps += 1
        if sync:
            self.sync()
        return stats

    def sync(self) -> None:
        """Make the trainer's adapter the next version. Requests that are running finish under the old one."""
        self._publish_trainers(self.weight_version + 1)

    @contextmanager
    def transaction(self, num_steps: int) -> Iterator[None]:
        """Make a block of `num_steps` unsynced optimizer steps all or nothing.

        If an error leaves the trainer in any other state than that before the block, `export_state` refuses.
        """
        assert not self._status.num_unsynced_steps
        needs_copy = num_steps > 1
        if needs_copy:
            self._trainer.begin_transaction()
        self._status.is_consistent = False
        try:
            yield
        except WorkerLost:
            raise
        except Exception:
            self._status.has_gradients = False
            if needs_copy:
                with suppress(RunError):  # it must not hide the first error
                    self._trainer.end_transaction(roll_back=True)
                    self._status.num_unsynced_steps = 0
            self._status.is_consistent = not self._status.num_unsynced_steps
            raise
        if needs_copy:
            self._trainer.end_transaction(roll_back=False)
        self._status.is_consistent = True

    @contextmanager
    def trainers_turn(self) -> Iterator[None]:
        """Lend the trainer the memory of the sampler's caches, if they take turns. Only passes and starts need it."""
        self._require_open()
        if not self._takes_turns:
            yield
            return
        has_released = Future[None]()
        standing_by = self.background.submit(self._loader.stand_by(has_released))
        try:
            ended, _ = wait([has_released, standing_by], return_when=FIRST_COMPLETED)
            ended.pop().result()
            yield
        finally:
            standing_by.cancel()

    def export_state(self) -> TrainerState:
        """Return all that a resume needs, by serving names."""
        if not self._status.is_consistent:
            raise RunError("The trainer stopped in the middle of a step, so its state cannot be saved.")
        state = self._trainer.export_state().renamed(self._names.to_serving)
        own_version = self.weight_version + bool(self._status.num_unsynced_steps)
        versions = range(own_version - 1, own_version - 1 - self._max_staleness, -1)
        earlier = [self._versions[version] for version in versions if version in self._versions]
        return replace(state, earlier=tuple(FlatTensors.joined(adapter.buckets) for adapter in earlier))

    def load_state(self, state: TrainerState, weight_version: int) -> None:
        """Give both engines a state that goes by serving names."""
        self._status = _TrainerStatus()
        self._versions = {}
        for age, adapter in enumerate(state.earlier[: self._max_staleness], 1):
            # The MTP head's factors are the present ones if the run did not draft with them then.
            tensors = state.masters.tensors() | adapter.tensors()
            self._versions[weight_version - age] = self._as_served(tensors, weight_version - age)
        if self._optional_trainer is None:
            self._publish(self._as_served(state.masters.tensors(), weight_version))
            return
        self._trainer.load_state(replace(state, earlier=()).renamed(self._names.to_megatron))
        self._publish_trainers(weight_version)

    def reset(self) -> None:
        """Start from the given adapter, or from a fresh one."""
        masters = FlatTensors.of(self.model.first_adapter(self._config.seed), torch.float32)
        self.load_state(TrainerState(masters), weight_version=0)

    @property
    def oldest_version(self) -> int:
        """The earliest version that the sampler can still draw under."""
        return min(self._versions, default=self.weight_version)

    def usage(self) -> tuple[int, SamplerUsage]:
        """Return the most bytes that the trainer has held on a device, and what the sampler has used."""
        trainers_peak = 0 if self._optional_trainer is None else self._trainer.peak_memory()
        return trainers_peak, SamplerUsage() if self._sampler is None else self._sampler.usage()

    def close(self) -> None:
        """Cancel all sampling."""
        self._is_open = False
        self.background.close()
        self._embeddings.close()

    @property
    def _trainer(self) -> Trainer:
        assert self._optional_trainer is not None, "this policy can only sample"
        self._require_open()
        return self._optional_trainer

    @property
    def _loader(self) -> AdapterLoader:
        assert self._optional_loader is not None, "this policy cannot sample"
        return self._optional_loader

    def _require_open(self) -> None:
        if not self._is_open:
            raise UserError("This Policy is closed. Use it inside its `with` block.")

    def _publish_trainers(self, version: int) -> None:
        """Make the trainer's adapter this version. It leaves the trainer only if there is a sampler to take it."""
        self._require_open()
        if self._sampler is None:
            self.weight_version = version
            self._status.num_unsynced_steps = 0
        else:
            self._publish(gather_adapter(self._trainer, self._names, self._served, version))

    def _publish(self, adapter: AdapterUpdate) -> None:
        self._versions[adapter.version] = adapter
        self.weight_version = adapter.version
        self._versions.pop(adapter.version - self._max_staleness - 1, None)
        self._status.num_unsynced_steps = 0
        if not self._max_staleness:  # else the sampler is busy with an earlier version, and loads this one in its turn
            self.background.run(self._loader.load(adapter))

    def _as_served(self, tensors: Mapping[str, Tensor], version: int) -> AdapterUpdate:
        served = {name: tensors[name].bfloat16() for name in self._served.shapes()}
        return AdapterUpdate.of(version, FlatTensors.of(served, torch.bfloat16))

    def _load_reference(self) -> None:
        """Give the trainer the adapter that the policy started from. A fresh one is the bare model, which it has."""
        if self.model.given and not self._status.has_reference:
            adapter = FlatTensors.of(self.model.first_adapter(self._config.seed), torch.bfloat16)
            self._trainer.load_reference(adapter.renamed(self._names.to_megatron))
            self._status.has_reference = True

    def _load_teacher(self) -> None:
        teacher = self.model.teacher
        if teacher and teacher.adapter.tensors and not self._status.has_teachers_adapter:
            self._trainer.load_teacher(FlatTensors.of(teacher.adapter.tensors, torch.bfloat16))
            self._status.has_teachers_adapter = True

    def _for_teacher(self, data: Sequence[Datum]) -> list[Datum]:
        teacher = self.model.teacher
        if teacher is None:
            raise UserError("This Policy has no teacher. Open it with `teacher` or `teacher_adapter`.")
        check_lengths(data, teacher.checkpoint.geometry.max_positions, "teacher")
        return [teacher.readable(datum) for datum in data]

    def _images_of(self, datum: Datum) -> Sequence[ImageKey]:
        """Return images among which are those that the datum's tokens stand for."""
        return datum.images

    def _encoded(
        self, data: Sequence[Datum], only: Container[int] | None = None, for_teacher: bool = False
    ) -> Sequence[Datum]:
        """Give the data their images' embeddings. Those outside `only` go through no pass, and get none."""
        self._require_open()
        shown: dict[int, list[ImageKey]] = {}
        for index, datum in enumerate(data):
            if datum.images or largest_token(datum) >= FIRST_IMAGE_TOKEN:
                spans = find_spans(datum.all_tokens, self._images_of(datum))
                shown[index] = [span.image for span in spans if only is None or index in only]
        if not shown:
            return data
        images = by_token(chain.from_iterable(shown.values()))
        encoded = by_token(self.background.run(self._embeddings.encode(images.values(), for_teacher)) if images else ())
        return [
            datum.with_images(encoded[image.token] for image in shown[index]) if index in shown else datum
            for index, datum in enumerate(data)
        ]

    def _temperature(self, temperature: float | None) -> float:
        """Return the temperature of the logprobs. Those of a greedy sample are at 1."""
        if temperature is None:
            return self._config.temperature
        if not 0 <= temperature < math.inf:
            raise UserError(f"temperature must be at least 0, not {temperature}.")
        return temperature or 1.0

    def _check_data(self, data: Sequence[Datum]) -> None:
        geometry = self.model.checkpoint.geometry
        check_data(data, geometry.vocab_size, geometry.max_positions)


def _unmasked(datum: Datum, scored: np.ndarray) -> Tensor:
    logprobs = np.zeros(len(datum.mask), np.float32)
    logprobs[datum.mask] = scored
    return torch.from_numpy(logprobs)
