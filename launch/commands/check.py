"""`lockstep check`: what a run would do. It starts no Ray and reads no weights."""

import json
import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from lockstep.launch.cluster.requirements import gpu_problems
from lockstep.launch.commands.agent_trial import AgentTrial, try_agent
from lockstep.launch.commands.trials import Trial, try_task
from lockstep.launch.console import printable
from lockstep.launch.jobs import Job, RlJob, SftJob, open_job
from lockstep.launch.memory.estimate import Estimate
from lockstep.launch.memory.plan import plan_memory
from lockstep.launch.placement import Placement
from lockstep.rl.chat.format import QUESTION
from lockstep.rl.config import ClusterConfig, Config
from lockstep.rl.data.example_survey import ExampleSurvey
from lockstep.rl.data.prompts import Survey
from lockstep.rl.errors import UserError
from lockstep.rl.formats.export.run import export_obstacles
from lockstep.rl.memory.plans import DeviceInfo
from lockstep.rl.memory.usage import measure_devices
from lockstep.rl.model.names import is_mtp, leaf
from lockstep.rl.run.callbacks import load_callbacks
from lockstep.rl.run.resume import with_stored_settings
from lockstep.rl.samples import Prompt
from lockstep.rl.task.task import UserCode

SHOWN_CHARACTERS = 3000
EXPORTS = {"peft": "for PEFT", "sglang": "--sglang", "merged": "--merge"}


@dataclass(frozen=True)
class Findings:
    """What a run would do. Print it, and look at its `problems`."""

    model: str
    teacher: str | None
    algorithm: str
    steps: int
    example: str | None  # in SFT, a row with brackets around the text that is trained
    rendered_prompt: str | None  # None if nothing is sampled
    label: Any
    thinking: bool  # the model thinks before it answers
    stop_tokens: Mapping[str, int]
    data: Survey | ExampleSurvey
    eval_prompts: Mapping[str, int]
    agent: AgentTrial | None
    trials: list[Trial]  # the label as a response, bare and boxed, and then a wrong one
    adapted: Mapping[str, int]  # modules, by kind
    adapter_parameters: int
    quantized: Mapping[str, int]
    exports: Mapping[str, str | None]  # for each form, why it will not work
    device: str
    memory_gib: Estimate | None
    problems: list[str]  # that would stop the run

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        rows = {
            "Model": self.model,
            "Teacher": self.teacher,
            "Algorithm": f"{self.algorithm}; {self.steps:,} steps",
            "Data": str(self.data),
            "Held out": _counts(self.eval_prompts),
            "An example": self.example and _shortened(self.example),
            "A prompt": self.rendered_prompt and _shortened(self.rendered_prompt),
            "Its label": self.rendered_prompt and repr(self.label),
            "Thinking": "on" if self.thinking else "off",
            "Stop tokens": ", ".join(f"{text} ({id_})" for text, id_ in self.stop_tokens.items()) or "none",
            "Agent": self.agent and str(self.agent),
            "Reward": "\n".join(map(str, self.trials)) or ("the agent's" if self.agent else "none"),
            "Adapted": f"{_counts(self.adapted)}; {self.adapter_parameters:,} parameters",
            "Quantized": _counts(self.quantized),
            "Exports": "\n".join(f"{EXPORTS[form]}: {why_not or 'works'}" for form, why_not in self.exports.items()),
        }
        if self.memory_gib:
            rows["Memory"] = f"on {self.device}: {self.memory_gib}"
        return "\n".join(f"{name:13}" + text.replace("\n", "\n" + " " * 13) for name, text in rows.items() if text)


def print_findings(config: Config, as_json: bool) -> None:
    """Print what a run would do, and fail if something would stop it."""
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        findings = run_check(config)
    print(json.dumps(findings.as_json(), indent=1) if as_json else printable(str(findings)))
    if findings.problems:
        raise UserError("\n".join(findings.problems))


def run_check(config: Config, code: UserCode | None = None) -> Findings:
    """Find what a run would do. With --gpu-memory, plan for the fewest GPUs of that size instead of this machine's."""
    config = with_stored_settings(config)
    load_callbacks(code.callbacks if code and code.callbacks else config.callbacks)
    with open_job(config, code, with_weights=False) as job:
        model = job.task.policy_model
        checkpoint = model.checkpoint
        chat = job.task.chat
        prompt = _first_prompt(job)
        trials, problems = try_task(job.rewarded, prompt) if job.rewarded and prompt else ([], [])
        agent = None
        if job.rewarded and job.rewarded.agent and prompt:
            agent, prompt = try_agent(job.rewarded, prompt)
            problems += agent.problems
        if config.device != "cpu" and config.gpu_memory is None:
            problems += gpu_problems()
        device, memory = _plan_memory(config, job, problems)
        uses_mtp = config.mtp.train or config.rollout.speculate > 0
        modules = [name for name in checkpoint.modules if ".visual." not in name and (uses_mtp or not is_mtp(name))]
        return Findings(
            model=f"{config.model}: {checkpoint.geometry.family.architecture}, {checkpoint.geometry.num_layers} layers",
            teacher=str(model.teacher) if config.has_teacher else None,
            algorithm=_describe_algorithm(config),
            steps=job.task.config.steps,
            example=_first_example(job) if isinstance(job, SftJob) else None,
            rendered_prompt=prompt.rendered if prompt else None,
            label=prompt.row.label if prompt else None,
            thinking=chat.thinks_after(prompt.rendered if prompt else chat.render(QUESTION)),
            stop_tokens={chat.tokenizer.convert_ids_to_tokens(id_) or f"id {id_}": id_ for id_ in chat.stop_tokens},
            data=job.survey(),
            eval_prompts=job.task.eval_sizes,
            agent=agent,
            trials=trials,
            adapted=_kinds(model.adapter.modules),
            adapter_parameters=model.adapter.num_parameters,
            quantized=_kinds(filter(checkpoint.is_quantized, modules)),
            exports=export_obstacles(model.adapter, checkpoint),
            device=device,
            memory_gib=memory,
            problems=problems,
        )


def _first_prompt(job: Job) -> Prompt | None:
    """Return the first prompt that the sampler would get. In SFT that is an evaluation's, if there is a reward."""
    if isinstance(job, RlJob):
        return job.task.prompts.take(0, 1, job.task.config.seed)[0][0]
    return next(iter(job.rewarded.eval_prompts.values()))[0] if job.rewarded else None


def _first_example(job: SftJob) -> str:
    (example,), _ = job.task.examples.take(0, 1, job.task.config.seed)
    return job.task.examples.show(example)


def _describe_algorithm(config: Config) -> str:
    """Name the table's row, and the user's functions that have passed their trials."""
    if config.method == "sft":
        return f"sft, on {config.batch_size:,} rows a step"
    own = {"advantage": config.advantage, "loss": config.loss.function}
    return ", ".join([config.algorithm, *(f"{part} {spec}" for part, spec in own.items() if spec)])


def _plan_memory(config: Config, job: Job, problems: list[str]) -> tuple[str, Estimate | None]:
    """Return the devices, in words, and the run's memory on each. Adds to `problems` if it does not fit."""
    is_imagined = config.gpu_memory is not None and config.device != "cpu"
    with_sampler = job.rewarded is not None
    num_gpus = _fewest_gpus(config, with_sampler) if is_imagined else torch.cuda.device_count()
    if config.device == "cuda" and not num_gpus:
        raise UserError("--device cuda, but this machine has no GPU. Plan for one with --gpu-memory GIB.")
    placement = Placement.choose(config, num_gpus, num_gpus, with_sampler=with_sampler)
    is_present = placement.device == "cpu" or torch.cuda.is_available()
    if not is_present and not is_imagined:
        return str(placement), None
    device = measure_devices(placement.device) if is_present else DeviceInfo()
    if is_imagined:
        device = replace(device, available=math.inf)
    try:
        plan = plan_memory(config, job.task.policy_model, job.workload, placement, device)
    except UserError as error:
        problems.append(str(error))
        return str(placement), None
    return str(placement), plan.estimate


def _fewest_gpus(config: ClusterConfig, with_sampler: bool) -> int:
    num_sampler_gpus = config.rollout.replicas * config.rollout.tp if with_sampler else 0
    if config.placement == "separate":
        return config.trainer.num_ranks + num_sampler_gpus
    return max(config.trainer.num_ranks, num_sampler_gpus)


def _kinds(modules: Iterable[str]) -> dict[str, int]:
    """Count modules by kind, such as q_proj or mtp.experts.up_proj."""
    counts: Counter[str] = Counter()
    for module in modules:
        mtp = "mtp." if is_mtp(module) else ""
        experts = "experts." if ".experts." in module else ""
        counts[mtp + experts + leaf(module)] += 1
    return dict(counts)


def _shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} x {count:,}" for name, count in counts.items()) or "none"
