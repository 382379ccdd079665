"""The sides of the comparison, and the works that each does. A measurement is named "side/work"."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.comparison import ours, stock
from benchmarks.comparison.floors import Cost, rollout_cost, step_cost, train_cost
from benchmarks.comparison.loop import Loop
from benchmarks.comparison.peft_trainer import Peft
from benchmarks.comparison.settings import Settings, as_config
from benchmarks.comparison.workload import Figures, Model
from benchmarks.comparison.works import MAX_BATCH, Work
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.weight_layout import Storage

SHORT = ("short_64", "short_8")
SEQUENCES = ("sequence_2000", "sequence_8000", "sequence_32000")
STEPS = ("pairs", "thinking", "long_prompt")
RELOAD = "reload"  # a work of stock SGLang's that samples nothing
# What a layer holds, averaged over a model's kinds of layer.
BF16_GIB = {"dense": 0.22, "moe": 1.6, "qwen3": 0.43}
STATE_GIB = {"dense": 0.0015, "moe": 0.0015, "qwen3": 0}  # for a request
TOKEN_GIB = {"dense": 2**-20, "moe": 2**-20, "qwen3": 2**-18}
ACTIVATION_GIB = 2**-13  # for a token of a micro-batch


@dataclass(frozen=True)
class Setup:
    """What all sides are built from."""

    dense: Model
    moe: Model
    recipe_model: Model
    qwen3: Model
    works: Mapping[str, Work]
    lockstep: Settings
    stock: Settings
    tune_fla: bool
    scratch: Path


@dataclass(frozen=True)
class Candidate:
    """A side with all the works that it can do."""

    name: str
    model: Model
    start: Callable[[Sequence[Work]], object]  # builds it, given the works that were chosen
    cost: Callable[[Checkpoint, Work], Cost]
    settings: Settings
    gib: float
    works: Sequence[str] = ()
    context: Sequence[str] = ()
    passing_gib: float = 0
    imports: Sequence[str] = ()
    is_trainer: bool = False
    needs_check: bool = False  # a checker must score what it draws

    @property
    def measurements(self) -> list[str]:
        return [f"{self.name}/{work}" for work in (*self.works, *self.context)]


@dataclass(frozen=True)
class LoopRun:
    """One measurement of `lockstep train` or `lockstep sft`. It has the card to itself."""

    name: str
    model: Model
    measure: Callable[[], list[Figures]]
    cost: Callable[[Checkpoint], Cost] | None = None


def candidates(setup: Setup) -> list[Candidate]:
    """List the sides in the order in which they start."""
    dense = setup.dense
    bf16 = replace(dense, quant=None)
    moe_bf16 = replace(setup.moe, quant=None)
    qwen3_bf16 = replace(setup.qwen3, quant=None)
    peer = partial(_stock, setup)
    sampler = partial(_sampler, setup)
    trainer = partial(_trainer, setup)
    peers = [
        peer("stock_lora", bf16, [*SHORT, "pairs", RELOAD], stock.PREFILL_GRAPHS),
        # In a prefill graph the triton LoRA backend launches blocks for the longest request, which may be slower.
        peer("stock_lora_eager", bf16, [*SHORT, "pairs"]),
        peer("stock_lora_cached", bf16, [*STEPS, RELOAD], stock.PREFIX_CACHE),
        peer("stock_lora_replay", bf16, [*SHORT, "pairs", "thinking"], stock.REPLAY),
        peer("stock_lora_awq", dense, [*SHORT, "pairs", "thinking"]),
        peer("stock_lora_csgmv", bf16, SHORT, stock.PREFILL_GRAPHS | {"lora_backend": "csgmv"}),
        peer("stock_lora_triton_attention", bf16, SHORT, stock.PREFILL_GRAPHS | {"attention_backend": "triton"}),
    ]
    context_peers = [
        peer("stock_bare", bf16, SHORT, stock.PREFILL_GRAPHS, lora=False),
        peer("stock_bare_cached", bf16, ["thinking", "long_prompt"], stock.PREFIX_CACHE, lora=False),
        peer("stock_bare_replay", bf16, [*SHORT, "thinking"], stock.REPLAY, lora=False),
        peer("stock_deterministic", bf16, SHORT, {"enable_deterministic_inference": True}),
    ]
    peft = Candidate(
        "peft",
        dense,
        start=partial(_start_peft, dense, setup.tune_fla),
        cost=train_cost,
        settings={"tune_fla": setup.tune_fla},
        gib=2.5 + 0.22 * dense.num_layers,
        works=["short_64", *STEPS, "sft"],
        passing_gib=20 + 1.3 * dense.num_layers,
        imports=["peft", "transformers.models.qwen3_5.modeling_qwen3_5"],
        is_trainer=True,
    )
    return [
        sampler("ours", dense, [*SHORT, "thinking", "long_prompt"], ["long_responses"]),
        sampler("ours_expanded", dense, SHORT, weights="expanded"),
        sampler("ours_packed", dense, SHORT, weights="packed"),
        sampler("ours_bf16", bf16, SHORT),
        sampler("ours_fp8", replace(dense, quant="fp8"), SHORT),
        *peers,
        *map(_as_context, context_peers),
        sampler("ours_wide", dense, [], ["short_256"]),
        peer("stock_moe_lora", moe_bf16, ["short_64"], stock.PREFILL_GRAPHS),
        peer("stock_moe_lora_csgmv", moe_bf16, ["short_64"], stock.PREFILL_GRAPHS | {"lora_backend": "csgmv"}),
        _as_context(peer("stock_moe_bare", moe_bf16, ["short_64"], stock.PREFILL_GRAPHS, lora=False)),
        sampler("ours_moe", setup.moe, ["short_64"], ["recipe"]),
        sampler("ours_moe_bf16", moe_bf16, ["short_64"]),
        peer("stock_qwen3_lora", qwen3_bf16, SHORT),
        _as_context(peer("stock_qwen3_bare", qwen3_bf16, SHORT, lora=False)),
        sampler("ours_qwen3", setup.qwen3, SHORT),
        sampler("ours_qwen3_bf16", qwen3_bf16, SHORT),
        peft,
        trainer("ours_trainer", dense, ["short_64", "thinking", "long_prompt", *SEQUENCES]),
        _as_context(trainer("ours_moe_trainer", setup.moe, ["short_64", "recipe"])),
    ]


def loop_runs(setup: Setup, rounds: int, throughput_steps: int, timeout: float) -> list[LoopRun]:
    dense = Loop(setup.dense, setup.lockstep, setup.scratch, timeout)
    recipe = Loop(setup.recipe_model, setup.lockstep, setup.scratch, timeout)
    packed = setup.lockstep.get("weights") != "expanded"

    def steps(side: str, loop: Loop, name: str) -> LoopRun:
        work = setup.works[name]
        cost = partial(step_cost, work=work, packed=packed)
        return LoopRun(f"{side}/{name}", loop.model, partial(loop.steps, work, rounds), cost)

    sft = setup.works["sft"]
    throughput = partial(dense.throughput, setup.works["thinking"], throughput_steps)
    return [
        *(steps("ours_loop", dense, name) for name in STEPS),
        steps("ours_loop_35b", recipe, "recipe"),
        LoopRun("ours_sft/sft", dense.model, partial(dense.sft_steps, sft, rounds), partial(train_cost, work=sft)),
        LoopRun("ours_loop/whole_rollouts", dense.model, partial(throughput, partial_rollouts=False)),
        LoopRun("ours_loop/partial_rollouts", dense.model, partial(throughput, partial_rollouts=True)),
        LoopRun("ours_loop/start", dense.model, partial(dense.start, setup.works["pairs"])),
    ]


def weights_gib(model: Model, storage: Storage) -> float:
    """Estimate the base's size on the card. Routed experts stay packed under any storage."""
    shares = {"packed": 0.32, "auto": 0.55, "expanded": 1}
    share = shares["packed" if model.has_experts else storage] if model.quant else 1
    return share * BF16_GIB[model.kind] * model.num_layers


def _caches_gib(model: Model, num_states: float, num_tokens: int) -> float:
    return model.num_layers * (STATE_GIB[model.kind] * num_states + TOKEN_GIB[model.kind] * num_tokens)


def _stock(
    setup: Setup, name: str, model: Model, names: Sequence[str], own: Settings | None = None, lora: bool = True
) -> Candidate:
    works = [setup.works[work] for work in names if work != RELOAD]
    settings = {**setup.stock, **(own or {})}
    caches_gib = _caches_gib(model, settings.get("max_mamba_cache_size", MAX_BATCH), stock.cache_tokens(works))
    return Candidate(
        name,
        model,
        start=partial(stock.StockSglang, model, lora, settings, works, scratch=setup.scratch),
        cost=partial(rollout_cost, packed=model.quant is not None),
        settings=settings,
        gib=6 + weights_gib(model, "packed") + caches_gib,
        works=names,
        imports=["sglang.srt.entrypoints.engine"],
    )


def _sampler(
    setup: Setup, name: str, model: Model, names: Sequence[str], context: Sequence[str] = (), weights: str = ""
) -> Candidate:
    works = [setup.works[work] for work in (*names, *context)]
    config = as_config({**setup.lockstep, "weights": weights} if weights else setup.lockstep)
    num_states = 1.5 * max(work.num_samples for work in works)  # with those of the shared prompts
    return Candidate(
        name,
        model,
        start=partial(ours.Sampler, model, config, works, drawn=setup.scratch / name),
        cost=partial(rollout_cost, packed=config.weights != "expanded"),
        settings=setup.lockstep,
        gib=7 + weights_gib(model, config.weights) + _caches_gib(model, num_states, ours.cache_tokens(works)),
        works=names,
        context=context,
        needs_check=True,
    )


def _trainer(setup: Setup, name: str, model: Model, names: Sequence[str]) -> Candidate:
    return Candidate(
        name,
        model,
        start=partial(_start_trainer, model, setup.lockstep),
        cost=train_cost,
        settings=setup.lockstep,
        gib=6 + (0.6 if model.has_experts else 0.3) * model.num_layers,
        works=names,
        passing_gib=10 + ACTIVATION_GIB * model.num_layers * ours.tokens_per_batch(as_config(setup.lockstep)),
        imports=["lockstep.trainer.trainer"],
        is_trainer=True,
    )


def _as_context(candidate: Candidate) -> Candidate:
    return replace(candidate, works=(), context=candidate.works)


def _start_trainer(model: Model, settings: Settings, chosen: Sequence[Work]) -> ours.Trainer:
    return ours.Trainer(model, as_config(settings), chosen[0])


def _start_peft(model: Model, tune_fla: bool, chosen: Sequence[Work]) -> Peft:
    return Peft(model, tune_fla, chosen[0])
