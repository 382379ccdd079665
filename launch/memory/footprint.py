"""What each side holds on a device whatever the work: the base weights, its process, and the adapter."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest

from lockstep.launch.placement import Placement
from lockstep.rl.config import PolicyConfig, TrainerConfig
from lockstep.rl.encoding.towers import Towers
from lockstep.rl.flat_tensors import BUCKET_BYTES
from lockstep.rl.formats.weight_layout import Segment, Storage, WeightLayout
from lockstep.rl.layouts import split_of
from lockstep.rl.memory.units import BF16_BYTES, FP32_BYTES, GIB, MIB
from lockstep.rl.model import experts, projection
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.geometry import Geometry
from lockstep.rl.model.names import EMBEDDING_KEY, FINAL_NORM_KEY, HEAD_KEY, MTP_KEY
from lockstep.rl.task.model import PolicyModel
from lockstep.rl.task.teacher import Teacher

# A process beside its tensors. On an H200, CUDA's context and the kernels take 0.73 GiB; on a CPU it is the imports.
PROCESS_BYTES = {"cuda": int(0.85 * GIB), "cpu": int(1.5 * GIB)}
# NCCL's buffers: 0.9 GiB a process group on an H200. Small GPUs have no NVLink, and so far fewer channels.
NCCL_GROUP_BYTES = int(0.9 * GIB)
NCCL_GROUP_FRACTION = 0.012
NUM_TRAINER_GROUPS = 5
WORKSPACE_BYTES = 128 * MIB  # cuBLAS's, the small tensors, and the partly used pages of torch's allocator
PAGE_BYTES = 2 * MIB  # a segment of the weights takes whole pages


@dataclass(frozen=True)
class Side:
    """The bytes of a side's fullest rank."""

    geometry: Geometry  # of its shard of a layer
    weights: int
    process: int
    adapter: int


@dataclass(frozen=True)
class Footprint:
    trainer: Side  # with its teacher
    sampler: Side
    shared_weights: int  # on the fullest device, if the sides share theirs
    teacher: Side | None = None  # what it adds to the trainer's

    @classmethod
    def of(
        cls, config: PolicyConfig, model: PolicyModel, placement: Placement, storage: Storage, budget: int
    ) -> "Footprint":
        trainer = config.trainer
        rollout = config.rollout
        split = split_of(config, with_trainer=bool(placement.trainer))
        serving = WeightLayout(model.checkpoint, storage, budget, split, rollout.tp, rollout.tp)
        training = serving
        if placement.trainer and (trainer.tp, trainer.ep) != (rollout.tp, rollout.tp):
            training = WeightLayout(model.checkpoint, storage, budget, split, trainer.tp, trainer.ep)

        whole_model = _segments(serving, stage=0, num_stages=1, with_mtp=rollout.speculate > 0)
        stages = [
            _segments(training, stage, trainer.pp, bool(model.adapter.mtp.modules)) for stage in range(trainer.pp)
        ]
        replica_ranks = [_held(serving, whole_model, rank, rank) for rank in range(rollout.tp)]
        sampler_ranks = replica_ranks * rollout.replicas if placement.replicas else []
        trainer_ranks = _held_by_trainer_ranks(training, stages, trainer)
        trainer_adapter = max(_trainer_adapter_bytes(training, segments, model) for segments in stages)
        teacher = None
        if model.teacher:
            layout = WeightLayout(
                model.teacher.checkpoint, teacher_storage(storage), budget, split, trainer.tp, trainer.ep
            )
            teacher, teacher_ranks = _teacher_footprint(model.teacher, layout, trainer)
            trainer_adapter += teacher.adapter
            for held, num_bytes in zip(trainer_ranks, teacher_ranks, strict=True):
                held["teacher"] = num_bytes

        process = PROCESS_BYTES[placement.device]
        nccl_group = min(NCCL_GROUP_BYTES, int(NCCL_GROUP_FRACTION * budget)) if placement.device == "cuda" else 0
        served = model.adapter.served(rollout.speculate > 0)
        sampler = Side(serving.geometry, weights=0, process=0, adapter=0)
        if sampler_ranks:
            sampler = Side(
                geometry=serving.geometry,
                weights=sum(sampler_ranks[0].values()),
                process=process + (2 * nccl_group if rollout.tp > 1 else 0),
                adapter=_sampler_adapter_bytes(serving, whole_model, served),
            )
        return cls(
            trainer=Side(
                geometry=training.geometry,
                weights=max(sum(held.values()) for held in trainer_ranks),
                process=process + (NUM_TRAINER_GROUPS * nccl_group if trainer.num_ranks > 1 else 0),
                adapter=trainer_adapter,
            ),
            sampler=sampler,
            shared_weights=max(
                sum((trained | sampled).values())
                for trained, sampled in zip_longest(trainer_ranks, sampler_ranks, fillvalue=dict[str, int]())
            ),
            teacher=teacher,
        )


def tower_limit(towers: Towers) -> int:
    """The most bytes of tensors in the vision tower's process."""
    return towers.num_bytes + WORKSPACE_BYTES


def tower_bytes(towers: Towers, device: str) -> int:
    return tower_limit(towers) + PROCESS_BYTES[device]


def teacher_storage(students: Storage) -> Storage:
    """How a teacher holds a base of its own. `auto` expands weights for decoding, which a teacher never does."""
    return "packed" if students == "auto" else students


def _teacher_footprint(teacher: Teacher, layout: WeightLayout, config: TrainerConfig) -> tuple[Side, list[int]]:
    """Return the teacher's fullest rank, and the bytes of its own weights on each rank."""
    stages = [_segments(layout, stage, config.pp, with_mtp=False) for stage in range(config.pp)]
    weights = [0] * config.num_ranks
    if not teacher.shares_base:
        weights = [sum(held.values()) for held in _held_by_trainer_ranks(layout, stages, config)]
    num_buffered = max(_count_values(layout, segments, teacher.adapter.spec)[1] for segments in stages)
    return Side(layout.geometry, max(weights), process=0, adapter=BF16_BYTES * num_buffered), weights


def _held_by_trainer_ranks(
    layout: WeightLayout, stages: list[list[Segment]], config: TrainerConfig
) -> list[dict[str, int]]:
    return [
        _held(layout, stages[_stage_of(config, rank)], rank % config.tp, rank % config.ep)
        for rank in range(config.num_ranks)
    ]


def _stage_of(config: TrainerConfig, rank: int) -> int:
    """Megatron counts tensor-parallel ranks first, then data-parallel ones, and then stages."""
    return rank // (config.tp * config.dp)


def _segments(layout: WeightLayout, stage: int, num_stages: int, with_mtp: bool) -> list[Segment]:
    """List the segments that a pipeline stage loads."""
    geometry = layout.geometry
    num_layers = geometry.num_layers // num_stages
    groups = {f"decoder.layers.{index}" for index in range(stage * num_layers, (stage + 1) * num_layers)}
    if stage == 0:
        groups.add(EMBEDDING_KEY)
    if stage == num_stages - 1:
        groups |= {f"{FINAL_NORM_KEY}.weight", EMBEDDING_KEY if geometry.tied else HEAD_KEY}
        if with_mtp:
            groups |= {MTP_KEY, EMBEDDING_KEY}
    return [segment for segment in layout.segments if segment.group in groups]


def _held(layout: WeightLayout, segments: Iterable[Segment], tp_rank: int, ep_rank: int) -> dict[str, int]:
    """The bytes of a rank's segments, by the names under which they are shared."""
    return {
        layout.name(segment, tp_rank, ep_rank): PAGE_BYTES * math.ceil(layout.num_bytes(segment) / PAGE_BYTES)
        for segment in segments
    }


def _trainer_adapter_bytes(layout: WeightLayout, segments: list[Segment], model: PolicyModel) -> int:
    num_masters, num_buffered = _count_values(layout, segments, model.adapter)
    optimizer_bytes = 4 * FP32_BYTES * num_masters  # the masters, their gradients and Adam's two moments
    buffer_bytes = BF16_BYTES * num_buffered * (2 if model.given else 1)  # a given adapter is the reference too
    # At different times: Adam's intermediate values, a copy of the gradients, and a bucket on its way to the host.
    export_bytes = min(3 * BUCKET_BYTES, (FP32_BYTES + BF16_BYTES) * model.adapter.num_parameters)
    return optimizer_bytes + buffer_bytes + max(FP32_BYTES * num_masters, export_bytes) + WORKSPACE_BYTES


def _sampler_adapter_bytes(layout: WeightLayout, segments: list[Segment], adapter: AdapterSpec) -> int:
    _, num_buffered = _count_values(layout, segments, adapter)
    # A load has the adapter as it was sent and as it is read back, and a byte for each comparison.
    return BF16_BYTES * num_buffered + (2 * BF16_BYTES + 1) * adapter.num_parameters + WORKSPACE_BYTES


def _count_values(layout: WeightLayout, segments: list[Segment], adapter: AdapterSpec) -> tuple[int, int]:
    """Count a rank's masters, and the values in its bf16 buffers, which are padded and hold fused factors."""
    num_masters = 0
    num_buffered = 0
    for entry in (layout.entries[key] for segment in segments for key in layout.segments[segment]):
        loras = {module: adapter.modules[module] for module in entry.parts if module in adapter.modules}
        num_masters += AdapterSpec(loras).num_parameters // (layout.ep if entry.is_experts else 1)
        if loras:
            rank = sum(lora.rank for lora in loras.values())
            padded_rank = rank + -rank % (experts if entry.is_experts else projection).RANK_ALIGNMENT
            num_experts = entry.only_part()[1][0] if entry.is_experts else 1
            num_outputs = sum(shape[-2] for shape in entry.parts.values())
            num_buffered += num_experts * padded_rank * (num_outputs + entry.num_inputs)
    return num_masters, num_buffered
