"""The settings as keywords. `python -m lockstep.launch.settings.reference` writes this from rl/config.py."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    from datasets import Dataset
    from pandas import DataFrame

    from lockstep.rl.task.environment import Environment

type Location = str | PathLike[str]
type Function = Location | Callable[..., Any]
type Table = Sequence[Mapping[str, Any]] | Dataset | DataFrame
type Data = Location | Table | Sequence[Location | Table] | Mapping[str, Table]
type AnyEnvironment = str | Environment | type[Environment]


class LoraSettings(TypedDict, total=False):
    rank: int
    """The rank of the LoRA factors."""
    alpha: float
    """The product of the factors is scaled by alpha / rank."""
    targets: str | Sequence[str]
    """Module names, such as q_proj. auto is all that stock SGLang serves; all-linear is all but the routed experts."""
    expert_rank: int
    """The rank of each routed expert's factors, if experts is a target. They are scaled like the others."""


class MtpSettings(TypedDict, total=False):
    train: bool
    """Train an adapter for the checkpoint's MTP head too, so that its drafts follow the policy."""
    depth: int | None
    """How many tokens in a row the head learns to draft. By default --rollout.speculate, or 1."""
    lr: float | None
    """A constant learning rate for the head. By default the policy's, with its schedule."""


class LossSettings(TypedDict, total=False):
    function: Function | None
    """Your own loss for one sample, instead of the algorithm's: file.py:function or package.module:function."""
    clip: float | None
    """How far a probability ratio may leave 1 before it is clipped. By default the algorithm's."""
    clip_high: float | None
    """The clip for ratios above 1 alone."""
    kl_coef: float
    """The weight of a KL penalty towards the policy that the run starts from. It costs one more forward pass."""
    entropy_coef: float
    """The weight of a bonus for the policy's entropy over the whole vocabulary."""


class WandbSettings(TypedDict, total=False):
    project: str | None
    """Naming a project turns wandb online."""
    mode: Literal["online", "offline", "disabled"] | None
    """By default online with a project and offline without."""
    entity: str | None
    """The wandb user or team."""


class TrainerSettings(TypedDict, total=False):
    dp: int
    """Data-parallel ranks. The trainer takes dp x tp x pp devices."""
    tp: int
    """Tensor-parallel ranks, with sequence parallelism. They share a machine."""
    pp: int
    """Pipeline stages."""
    ep: int
    """Expert-parallel ranks: over how many of the dp x tp ranks the routed experts are sharded."""
    resource: str | None
    """A Ray resource that its machines must have, such as accelerator_type:H100."""
    tokens_per_batch: int | None
    """A micro-batch's tokens, lowered if memory is short: by default 10240, or 20480 on a GPU with memory to spare."""
    recompute: bool | None
    """Compute layers again in the backward pass: by default as few as a GPU's memory allows, and all on a CPU."""
    share_prefixes: bool
    """Compute a common prefix, such as a group's prompt, once. --trainer.no-share-prefixes turns it off."""
    max_grad_norm: float
    """Gradients are clipped to this norm; 0 does not clip."""
    weight_decay: float
    """AdamW's weight decay."""
    adam_betas: Sequence[float]
    """AdamW's two decay rates."""


class RolloutSettings(TypedDict, total=False):
    replicas: int
    """SGLang engines. Each takes tp devices of one machine."""
    tp: int
    """Tensor-parallel ranks in each. They also shard the routed experts."""
    resource: str | None
    """A Ray resource that their machines must have."""
    stall_timeout: float
    """The seconds that a replica with work may go without drawing anything before it is replaced."""
    max_batch: int
    """The most requests that a replica decodes together. Lowered if memory is short. 256 with partial rollouts."""
    speculate: int
    """The tokens that the MTP head drafts for each pass of the model. It changes the time and no sample."""
    prefill_chunk: int
    """The most prompt tokens in one forward pass. Lowered if memory is short."""
    cache_tokens: int | None
    """The size of the key-value cache. By default a full batch at full length, as far as memory allows."""
    memory_fraction: float | None
    """The largest fraction of the run's memory on a device that the sampler may take, its weights included."""
    attention_backend: Literal["auto", "triton", "flashinfer"]
    """Attention is always Lockstep's own; a request for flashinfer is switched, with the reason in the log."""


class Settings(TypedDict, total=False):
    model: Location | None
    """A checkpoint folder or a hub id."""
    revision: str | None
    """A hub model's branch, tag or commit. By default the commit that the run began with, or else the latest."""
    adapter: Location | None
    """A PEFT LoRA folder or a run's checkpoint. Its modules, ranks and scales replace the lora settings."""
    other_base: bool
    """Use --adapter or --teacher-adapter although it was trained on another model than the one it is put on."""
    weights: Literal["auto", "packed", "expanded"]
    """How int4 and FP8 weights are held. The logprobs are the same; auto expands narrow int4 ones if there is room."""
    images: bool
    """Plan memory for images that only an environment, an agent or a client will bring. The data's always are."""
    lora: LoraSettings
    mtp: MtpSettings
    teacher: Location | None
    """A checkpoint folder or a hub id with the vocabulary of --model. By default --model, given --teacher-adapter."""
    teacher_revision: str | None
    """A hub teacher's branch, tag or commit. By default the commit that the run began with, or else the latest."""
    teacher_adapter: Location | None
    """A PEFT LoRA folder or a run's checkpoint, for the teacher."""
    data: Data | None
    """The prompts: JSONL, JSON, Parquet or CSV files, or data sets on the hub. Several are mixed."""
    eval_data: Data | None
    """Files of held-out prompts, each reported as eval/NAME."""
    eval_prompts: int | None
    """Use only the first rows of each evaluation file."""
    prompt_key: str | None
    """The prompt's column, dotted if nested. By default the first of prompt, messages, question and problem."""
    prompt_template: str | None
    """The prompt over a row's columns, such as '{context} {question}'. One column alone leaves the others out."""
    label_key: str | None
    """The label's column, dotted if nested. By default label, reward_model.ground_truth, answer or ground_truth."""
    image_key: str | None
    """The column with a row's image or list of images. By default image or images."""
    fetch_image_urls: bool
    """Download the images that the data gives as HTTP or HTTPS URLs, when it is read. Without this they are refused."""
    reward: Function | Sequence[Function]
    """math, exact, f1, regex:PATTERN, a URL, file.py:function or module:function. Empty with a teacher or an agent."""
    reward_weights: float | Sequence[float]
    """A weight for each reward; by default 1. A reward of weight 0 is only logged."""
    reward_timeout: float
    """The seconds that one call of the reward or the environment may take before it is stopped."""
    reward_workers: int
    """The most processes that call the reward and the environment."""
    reward_max_failures: float
    """The fraction of a step's or an evaluation's samples whose reward may fail before the run stops."""
    environment: AnyEnvironment | None
    """For a multi-turn task: file.py:Class or package.module:Class, a subclass of lockstep.Environment."""
    max_turns: int
    """The most turns of the model in one episode, or in each branch of an agent's. 100 with an agent."""
    agent: Function | None
    """An agent that calls an OpenAI URL: file.py:function, package.module:function or command:PROGRAM ARGUMENTS."""
    agent_timeout: float
    """The seconds that an episode may take, apart from waiting for the model, before it is stopped."""
    agent_max_calls: int
    """The most calls in one episode, with retries. One that makes more is stopped, and not trained on."""
    agent_workers: int | None
    """The most episodes that run at once, each in its own process. By default a step's, and at least 64."""
    agent_redraws: bool
    """Give identical calls that overlap different replies. Which caller gets which then depends on timing."""
    tools: Location | None
    """A JSON file of tool schemas for the chat template. A row's tools column goes before it."""
    system_prompt: str | None
    """Put before every conversation that has no system message."""
    thinking: bool | None
    """Qwen3's and Qwen3.5's thinking mode. By default the chat template's choice."""
    reasoning_effort: Literal["minimal", "low", "medium", "high", "xhigh"] | None
    """How hard the chat template asks the model to think. Qwen3.8's takes low, medium and, by default, xhigh."""
    preserve_thinking: bool | None
    """Show the reasoning before the last user message too. By default Qwen3.8's template does, and Qwen3.6's not."""
    date: str
    """The day, as YYYY-MM-DD, that a chat template takes for today. It is fixed, so that prompts never change."""
    max_image_pixels: int
    """A larger image is scaled down to this many pixels. Qwen3.5 takes a token for every 1,024."""
    seed: int
    """Decides the adapter's start, the order of the prompts and every sample."""
    max_prompt_tokens: int
    """Longer training prompts are skipped and counted; a longer evaluation prompt is refused. Images do not count."""
    max_new_tokens: int
    """The longest response, with all its turns and observations, or the longest branch of an agent's episode."""
    temperature: float
    """For sampling and for the trainer's logprobs alike."""
    stop: str | Sequence[str]
    """Strings that end the model's turn. The response keeps the token that completes one."""
    prompts_per_step: int
    """Groups per step."""
    samples_per_prompt: int
    """The size of a group. The built-in advantages compare its samples, so they need two."""
    algorithm: Literal["grpo", "dr_grpo", "dapo", "gspo", "rloo", "cispo"]
    """How advantages are scaled, tokens weighted and ratios clipped."""
    advantage: Function | None
    """Your own function from a group's rewards to its advantages: file.py:function or package.module:function."""
    teacher_coef: float
    """With a teacher, each token's advantage gains this times the teacher's logprob minus the sampled one."""
    dynamic_sampling: bool | None
    """Replace groups whose rewards are all equal by sampling more prompts. By default only with dapo."""
    max_sampling_rounds: int
    """How often dynamic sampling may draw --prompts-per-step prompts in one step."""
    updates_per_step: int
    """Optimizer steps per rollout, each on its part of the groups."""
    max_staleness: int
    """How many steps sampling may run ahead of training, beside it."""
    stale_check_share: float
    """The fraction of stale samples that is checked under the adapter that drew them. Fresh or partial ones all are."""
    partial_rollouts: bool | None
    """Train once enough groups are whole, and let longer responses go on under the next adapter. Off by default."""
    span_tokens: int | None
    """The tokens after which partial rollouts pause a response. By default 6 x the last step's mean length."""
    max_wait_steps: int
    """Partial rollouts sample up to this many steps ahead, and train on a group within as many of its start."""
    loss: LossSettings | Callable[..., Any]
    completion_key: str | None
    """SFT: the completion's column. By default the first of completion, response, output, solution and answer."""
    batch_size: int
    """SFT: the rows in a step, over all ranks. Their sequences are packed into micro-batches."""
    max_length: int | None
    """SFT: rows with more tokens are skipped and counted. By default the model's positions."""
    method: Literal["rl", "sft"]
    """What `lockstep sft` sets. It has its own defaults: one epoch, no reward, and a linear decay from 1e-4."""
    steps: int
    """The step to stop after. A larger value extends a finished run."""
    epochs: float | None
    """Instead of --steps: as many steps as go through the training data this many times."""
    lr: float
    """The learning rate, at its peak."""
    warmup_steps: int
    """The step at which the learning rate, rising evenly, reaches --lr."""
    lr_decay: Literal["constant", "linear", "cosine"]
    """How the learning rate falls after the warm-up."""
    lr_decay_steps: int | None
    """The last step of the decay. By default --steps, so that extending a run raises its rate again."""
    min_lr: float
    """The learning rate at the end of the decay."""
    eval_every: int
    """Steps between evaluations. There is always one before the first step and one after the last."""
    eval_samples_per_prompt: int
    """Samples per evaluation prompt. Above 1, pass@k is reported too."""
    eval_pass_reward: float
    """The least reward that counts as a pass in pass@k."""
    eval_temperature: float | None
    """By default the training temperature; 0 is greedy."""
    eval_top_p: float
    """Nucleus sampling, for evaluation only."""
    eval_top_k: int
    """Top-k sampling, for evaluation only; 0 keeps every token."""
    out: Location | None
    """The run's folder; the same folder resumes. By default one under runs/, named after the other settings."""
    save_every: int
    """Steps between the checkpoints that are kept. The last step's always is; 0 keeps only that."""
    keep_checkpoints: int | None
    """Keep only the last so many of the --save-every checkpoints. By default all."""
    callbacks: Function | Sequence[Function]
    """Functions, as file.py:function, that are called after each step and evaluation, and can log and stop."""
    wandb: WandbSettings
    device: Literal["auto", "cuda", "cpu"]
    """auto is cuda if the Ray cluster has a GPU."""
    placement: Literal["auto", "shared", "separate"]
    """Whether the trainer and the sampler use the same GPUs. auto separates them if enough are free."""
    gpu_memory: float | None
    """The most GiB that the run may take of each GPU, or with --device cpu of the host. By default what is free."""
    split: int | None
    """The parts in each tensor-parallel sum. They decide the bits; by default the run's, or the fewest possible."""
    max_restarts: int
    """How many lost workers are replaced while the run gets no further."""
    timeout: float
    """The seconds that a worker may take to start, or the trainer for one step, before it is replaced."""
    trainer: TrainerSettings
    rollout: RolloutSettings
