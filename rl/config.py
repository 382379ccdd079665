"""A run's settings. A field's docstring is its help text, its type holds its range, and a recipe is these as TOML."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Annotated, Any, Literal

import tomli_w
from annotated_types import Interval
from pydantic import AllowInfNan, StrictFloat, StrictInt

from lockstep.rl.redaction import hide_secrets

TINY = 1e-5  # for settings that must be above 0; SGLang takes a smaller temperature for greedy
MAX_DRAFTS = 8  # SGLang's table of a request's cache slots has room for no more beyond the longest response
ONE_OR_SEVERAL = ("data", "reward")  # a list of one is stored, and named, as that one value

Whole = Annotated[StrictInt, Interval(ge=0)]
Count = Annotated[StrictInt, Interval(ge=1)]
Number = Annotated[StrictFloat, AllowInfNan(False)]
NonNegative = Annotated[Number, Interval(ge=0)]
Positive = Annotated[Number, Interval(ge=TINY)]
Fraction = Annotated[Number, Interval(ge=TINY, le=1)]
DecayRate = Annotated[Number, Interval(ge=0, le=1 - TINY)]
ReasoningEffort = Literal["minimal", "low", "medium", "high", "xhigh"]


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    rank: Count = 32
    """The rank of the LoRA factors."""
    alpha: Positive = 32.0
    """The product of the factors is scaled by alpha / rank."""
    targets: tuple[str, ...] = ("auto",)
    """Module names, such as q_proj. auto is all that stock SGLang serves; all-linear is all but the routed experts."""
    expert_rank: Count = 4
    """The rank of each routed expert's factors, if experts is a target. They are scaled like the others."""


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    function: str | None = None
    """Your own loss for one sample, instead of the algorithm's: file.py:function or package.module:function."""
    clip: NonNegative | None = None
    """How far a probability ratio may leave 1 before it is clipped. By default the algorithm's."""
    clip_high: NonNegative | None = None
    """The clip for ratios above 1 alone."""
    kl_coef: NonNegative = 0.0
    """The weight of a KL penalty towards the policy that the run starts from. It costs one more forward pass."""
    entropy_coef: NonNegative = 0.0
    """The weight of a bonus for the policy's entropy over the whole vocabulary."""


@dataclass(frozen=True, kw_only=True)
class MtpConfig:
    train: bool = False
    """Train an adapter for the checkpoint's MTP head too, so that its drafts follow the policy."""
    depth: Annotated[StrictInt, Interval(ge=1, le=MAX_DRAFTS)] | None = None
    """How many tokens in a row the head learns to draft. By default --rollout.speculate, or 1."""
    lr: NonNegative | None = None
    """A constant learning rate for the head. By default the policy's, with its schedule."""

    def depth_for(self, speculate: int) -> int:
        """The depth that is trained when the sampler drafts this many tokens."""
        return self.depth or speculate or 1


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    dp: Count = 1
    """Data-parallel ranks. The trainer takes dp x tp x pp devices."""
    tp: Count = 1
    """Tensor-parallel ranks, with sequence parallelism. They share a machine."""
    pp: Count = 1
    """Pipeline stages."""
    ep: Count = 1
    """Expert-parallel ranks: over how many of the dp x tp ranks the routed experts are sharded."""
    resource: str | None = None
    """A Ray resource that its machines must have, such as accelerator_type:H100."""
    tokens_per_batch: Count | None = None
    """A micro-batch's tokens, lowered if memory is short: by default 10240, or 20480 on a GPU with memory to spare."""
    recompute: bool | None = None
    """Compute layers again in the backward pass: by default as few as a GPU's memory allows, and all on a CPU."""
    share_prefixes: bool = True
    """Compute a common prefix, such as a group's prompt, once. --trainer.no-share-prefixes turns it off."""
    max_grad_norm: NonNegative = 1.0
    """Gradients are clipped to this norm; 0 does not clip."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    adam_betas: tuple[DecayRate, DecayRate] = (0.9, 0.98)
    """AdamW's two decay rates."""

    @property
    def num_ranks(self) -> int:
        return self.dp * self.tp * self.pp


@dataclass(frozen=True, kw_only=True)
class RolloutConfig:
    replicas: Count = 1
    """SGLang engines. Each takes tp devices of one machine."""
    tp: Count = 1
    """Tensor-parallel ranks in each. They also shard the routed experts."""
    resource: str | None = None
    """A Ray resource that their machines must have."""
    stall_timeout: Positive = 600.0
    """The seconds that a replica with work may go without drawing anything before it is replaced."""
    max_batch: Count = 64
    """The most requests that a replica decodes together. Lowered if memory is short. 256 with partial rollouts."""
    speculate: Annotated[StrictInt, Interval(ge=0, le=MAX_DRAFTS)] = 0
    """The tokens that the MTP head drafts for each pass of the model. It changes the time and no sample."""
    prefill_chunk: Count = 8192
    """The most prompt tokens in one forward pass. Lowered if memory is short."""
    cache_tokens: Count | None = None
    """The size of the key-value cache. By default a full batch at full length, as far as memory allows."""
    memory_fraction: Fraction | None = None
    """The largest fraction of the run's memory on a device that the sampler may take, its weights included."""
    attention_backend: Literal["auto", "triton", "flashinfer"] = "auto"
    """Attention is always Lockstep's own; a request for flashinfer is switched, with the reason in the log."""


@dataclass(frozen=True, kw_only=True)
class WandbConfig:
    project: str | None = None
    """Naming a project turns wandb online."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """By default online with a project and offline without."""
    entity: str | None = None
    """The wandb user or team."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The base model and its adapter."""

    model: str | None = None
    """A checkpoint folder or a hub id."""
    revision: str | None = None
    """A hub model's branch, tag or commit. By default the commit that the run began with, or else the latest."""
    adapter: str | None = None
    """A PEFT LoRA folder or a run's checkpoint. Its modules, ranks and scales replace the lora settings."""
    other_base: bool = False
    """Use --adapter or --teacher-adapter although it was trained on another model than the one it is put on."""
    weights: Literal["auto", "packed", "expanded"] = "auto"
    """How int4 and FP8 weights are held. The logprobs are the same; auto expands narrow int4 ones if there is room."""
    images: bool = False
    """Plan memory for images that only an environment, an agent or a client will bring. The data's always are."""
    lora: LoraConfig = field(default_factory=LoraConfig)
    mtp: MtpConfig = field(default_factory=MtpConfig)


@dataclass(frozen=True, kw_only=True)
class TeacherConfig:
    """The model that is distilled from."""

    teacher: str | None = None
    """A checkpoint folder or a hub id with the vocabulary of --model. By default --model, given --teacher-adapter."""
    teacher_revision: str | None = None
    """A hub teacher's branch, tag or commit. By default the commit that the run began with, or else the latest."""
    teacher_adapter: str | None = None
    """A PEFT LoRA folder or a run's checkpoint, for the teacher."""

    @property
    def has_teacher(self) -> bool:
        return bool(self.teacher or self.teacher_adapter)


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Where the prompts and their labels are."""

    data: tuple[str, ...] = ()
    """The prompts: JSONL, JSON, Parquet or CSV files, or data sets on the hub. Several are mixed."""
    eval_data: tuple[str, ...] = ()
    """Files of held-out prompts, each reported as eval/NAME."""
    eval_prompts: Count | None = None
    """Use only the first rows of each evaluation file."""
    prompt_key: str | None = None
    """The prompt's column, dotted if nested. By default the first of prompt, messages, question and problem."""
    prompt_template: str | None = None
    """The prompt over a row's columns, such as '{context} {question}'. One column alone leaves the others out."""
    label_key: str | None = None
    """The label's column, dotted if nested. By default label, reward_model.ground_truth, answer or ground_truth."""
    image_key: str | None = None
    """The column with a row's image or list of images. By default image or images."""
    fetch_image_urls: bool = False
    """Download the images that the data gives as HTTP or HTTPS URLs, when it is read. Without this they are refused."""


@dataclass(frozen=True, kw_only=True)
class RewardConfig:
    """What scores a response, and what answers the model between its turns."""

    reward: tuple[str, ...] = ("math",)
    """math, exact, f1, regex:PATTERN, a URL, file.py:function or module:function. Empty with a teacher or an agent."""
    reward_weights: tuple[Number, ...] = ()
    """A weight for each reward; by default 1. A reward of weight 0 is only logged."""
    reward_timeout: Positive = 60.0
    """The seconds that one call of the reward or the environment may take before it is stopped."""
    reward_workers: Count = 4
    """The most processes that call the reward and the environment."""
    reward_max_failures: Annotated[Number, Interval(ge=0, le=1)] = 0.25
    """The fraction of a step's or an evaluation's samples whose reward may fail before the run stops."""
    environment: str | None = None
    """For a multi-turn task: file.py:Class or package.module:Class, a subclass of lockstep.Environment."""
    max_turns: Count = 8
    """The most turns of the model in one episode, or in each branch of an agent's. 100 with an agent."""


@dataclass(frozen=True, kw_only=True)
class AgentConfig:
    """The user's agent, which plays each episode through an OpenAI-compatible endpoint."""

    agent: str | None = None
    """An agent that calls an OpenAI URL: file.py:function, package.module:function or command:PROGRAM ARGUMENTS."""
    agent_timeout: Positive = 600.0
    """The seconds that an episode may take, apart from waiting for the model, before it is stopped."""
    agent_max_calls: Count = 256
    """The most calls in one episode, with retries. One that makes more is stopped, and not trained on."""
    agent_workers: Count | None = None
    """The most episodes that run at once, each in its own process. By default a step's, and at least 64."""
    agent_redraws: bool = False
    """Give identical calls that overlap different replies. Which caller gets which then depends on timing."""


@dataclass(frozen=True, kw_only=True)
class ChatConfig:
    """What the chat template is given beside a conversation."""

    tools: str | None = None
    """A JSON file of tool schemas for the chat template. A row's tools column goes before it."""
    system_prompt: str | None = None
    """Put before every conversation that has no system message."""
    thinking: bool | None = None
    """Qwen3's and Qwen3.5's thinking mode. By default the chat template's choice."""
    reasoning_effort: ReasoningEffort | None = None
    """How hard the chat template asks the model to think. Qwen3.8's takes low, medium and, by default, xhigh."""
    preserve_thinking: bool | None = None
    """Show the reasoning before the last user message too. By default Qwen3.8's template does, and Qwen3.6's not."""
    date: str = "2026-01-01"
    """The day, as YYYY-MM-DD, that a chat template takes for today. It is fixed, so that prompts never change."""
    max_image_pixels: Count = 1024 * 1024
    """A larger image is scaled down to this many pixels. Qwen3.5 takes a token for every 1,024."""


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """How responses are drawn."""

    seed: Whole = 0
    """Decides the adapter's start, the order of the prompts and every sample."""
    max_prompt_tokens: Count = 2048
    """Longer training prompts are skipped and counted; a longer evaluation prompt is refused. Images do not count."""
    max_new_tokens: Count = 1024
    """The longest response, with all its turns and observations, or the longest branch of an agent's episode."""
    temperature: Positive = 1.0
    """For sampling and for the trainer's logprobs alike."""
    stop: tuple[str, ...] = ()
    """Strings that end the model's turn. The response keeps the token that completes one."""


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig:
    """What a step samples, and how it learns from that."""

    prompts_per_step: Count = 8
    """Groups per step."""
    samples_per_prompt: Count = 8
    """The size of a group. The built-in advantages compare its samples, so they need two."""
    algorithm: Literal["grpo", "dr_grpo", "dapo", "gspo", "rloo", "cispo"] = "grpo"
    """How advantages are scaled, tokens weighted and ratios clipped."""
    advantage: str | None = None
    """Your own function from a group's rewards to its advantages: file.py:function or package.module:function."""
    teacher_coef: NonNegative = 1.0
    """With a teacher, each token's advantage gains this times the teacher's logprob minus the sampled one."""
    dynamic_sampling: bool | None = None
    """Replace groups whose rewards are all equal by sampling more prompts. By default only with dapo."""
    max_sampling_rounds: Count = 4
    """How often dynamic sampling may draw --prompts-per-step prompts in one step."""
    updates_per_step: Count = 1
    """Optimizer steps per rollout, each on its part of the groups."""
    max_staleness: Whole = 0
    """How many steps sampling may run ahead of training, beside it."""
    stale_check_share: Fraction = 0.25
    """The fraction of stale samples that is checked under the adapter that drew them. Fresh or partial ones all are."""
    partial_rollouts: bool | None = None
    """Train once enough groups are whole, and let longer responses go on under the next adapter. Off by default."""
    span_tokens: Count | None = None
    """The tokens after which partial rollouts pause a response. By default 6 x the last step's mean length."""
    max_wait_steps: Count = 3
    """Partial rollouts sample up to this many steps ahead, and train on a group within as many of its start."""
    loss: LossConfig = field(default_factory=LossConfig)


@dataclass(frozen=True, kw_only=True)
class SftConfig:
    """What a step of supervised fine-tuning trains on."""

    completion_key: str | None = None
    """SFT: the completion's column. By default the first of completion, response, output, solution and answer."""
    batch_size: Count = 32
    """SFT: the rows in a step, over all ranks. Their sequences are packed into micro-batches."""
    max_length: Count | None = None
    """SFT: rows with more tokens are skipped and counted. By default the model's positions."""


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    """The method of the run, its length and its learning rate."""

    method: Literal["rl", "sft"] = "rl"
    """What `lockstep sft` sets. It has its own defaults: one epoch, no reward, and a linear decay from 1e-4."""
    steps: Count = 100
    """The step to stop after. A larger value extends a finished run."""
    epochs: Positive | None = None
    """Instead of --steps: as many steps as go through the training data this many times."""
    lr: NonNegative = 1e-5
    """The learning rate, at its peak."""
    warmup_steps: Whole = 0
    """The step at which the learning rate, rising evenly, reaches --lr."""
    lr_decay: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    lr_decay_steps: Count | None = None
    """The last step of the decay. By default --steps, so that extending a run raises its rate again."""
    min_lr: NonNegative = 0.0
    """The learning rate at the end of the decay."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """When and how the held-out prompts are scored."""

    eval_every: Whole = 20
    """Steps between evaluations. There is always one before the first step and one after the last."""
    eval_samples_per_prompt: Count = 1
    """Samples per evaluation prompt. Above 1, pass@k is reported too."""
    eval_pass_reward: Number = 1.0
    """The least reward that counts as a pass in pass@k."""
    eval_temperature: NonNegative | None = None
    """By default the training temperature; 0 is greedy."""
    eval_top_p: Fraction = 1.0
    """Nucleus sampling, for evaluation only."""
    eval_top_k: Whole = 0
    """Top-k sampling, for evaluation only; 0 keeps every token."""


@dataclass(frozen=True, kw_only=True)
class OutputConfig:
    """What the run keeps, and where."""

    out: str | None = None
    """The run's folder; the same folder resumes. By default one under runs/, named after the other settings."""
    save_every: Whole = 20
    """Steps between the checkpoints that are kept. The last step's always is; 0 keeps only that."""
    keep_checkpoints: Count | None = None
    """Keep only the last so many of the --save-every checkpoints. By default all."""
    callbacks: tuple[str, ...] = ()
    """Functions, as file.py:function, that are called after each step and evaluation, and can log and stop."""
    wandb: WandbConfig = field(default_factory=WandbConfig)


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    """The workers and their devices."""

    device: Literal["auto", "cuda", "cpu"] = "auto"
    """auto is cuda if the Ray cluster has a GPU."""
    placement: Literal["auto", "shared", "separate"] = "auto"
    """Whether the trainer and the sampler use the same GPUs. auto separates them if enough are free."""
    gpu_memory: Positive | None = None
    """The most GiB that the run may take of each GPU, or with --device cpu of the host. By default what is free."""
    split: Count | None = None
    """The parts in each tensor-parallel sum. They decide the bits; by default the run's, or the fewest possible."""
    max_restarts: Whole = 3
    """How many lost workers are replaced while the run gets no further."""
    timeout: Positive = 3600.0
    """The seconds that a worker may take to start, or the trainer for one step, before it is replaced."""
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)


@dataclass(frozen=True, kw_only=True)
class PolicyConfig(ClusterConfig, SamplingConfig, ChatConfig, TeacherConfig, ModelConfig):
    """The settings of a model and its adapter on both engines, without a task."""


@dataclass(frozen=True, kw_only=True)
class Config(
    PolicyConfig,
    ClusterConfig,
    OutputConfig,
    EvalConfig,
    ScheduleConfig,
    SftConfig,
    AlgorithmConfig,
    SamplingConfig,
    ChatConfig,
    AgentConfig,
    RewardConfig,
    DataConfig,
    TeacherConfig,
    ModelConfig,
):
    """All of a run's settings. Their flags are flat, but a component is typed to take only the section that it needs.

    A dataclass lists the fields of its last base first.
    """

    def __post_init__(self) -> None:
        for name in ONE_OR_SEVERAL:  # a string would pass for a list of its letters
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))

    @property
    def has_reward(self) -> bool:
        """Whether anything is named that scores responses."""
        return bool(self.reward or self.environment or self.agent)


# Settings, or their prefixes, that say how a run is carried out and watched. They change neither what it learns nor
# how that is scored.
OPERATIONAL = (
    "out",
    "steps",
    "epochs",
    "callbacks",
    "save_every",
    "keep_checkpoints",
    "eval_every",
    "other_base",
    "timeout",
    "reward_timeout",
    "reward_workers",
    "reward_max_failures",
    "agent_timeout",
    "agent_workers",
    "device",
    "gpu_memory",
    "weights",
    "images",
    "fetch_image_urls",
    "split",
    "placement",
    "max_restarts",
    "stale_check_share",
    "trainer.tokens_per_batch",
    "trainer.recompute",
    "trainer.share_prefixes",
    "trainer.dp",
    "trainer.tp",
    "trainer.pp",
    "trainer.ep",
    "trainer.resource",
    "rollout.",
    "wandb.",
)


def narrow[Section](config: Any, section: type[Section]) -> Section:
    """A `section` with the values that `config` has for its settings."""
    names = {setting.name for setting in fields(section)}  # type: ignore[arg-type]
    return section(**{name: value for name, value in vars(config).items() if name in names})


def flag(key: str) -> str:
    """The command line's spelling of a setting's dotted key."""
    return "--" + key.replace("_", "-")


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings of a nested table, by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def to_table(config: Config) -> dict[str, Any]:
    """The settings as they are saved and shown, without the secrets in a reward's URL."""
    table = asdict(without_secrets(config), dict_factory=_toml_table)
    if not config.data:
        del table["data"]
    return {key: as_stored(key, value) for key, value in table.items()}


def as_stored(key: str, value: Any) -> Any:
    """A setting's value as a run stores it, and as its folder is named after it."""
    if not isinstance(value, tuple | list):
        return value
    return value[0] if key in ONE_OR_SEVERAL and len(value) == 1 else list(value)


def without_secrets(config: Config) -> Config:
    return replace(config, reward=tuple(map(hide_secrets, config.reward)))


def to_toml(config: Config) -> str:
    return tomli_w.dumps(to_table(config))


def _toml_table(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Leave out each None, which TOML cannot write. Every setting that can be None has that as its default."""
    return {key: list(value) if isinstance(value, tuple) else value for key, value in items if value is not None}
