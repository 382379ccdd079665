"""Everything that a run's settings point to, opened and checked before any worker starts."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash

from lockstep.rl.agent.row_limits import check_images_fit_a_request
from lockstep.rl.agent.runner import Agent, open_agent
from lockstep.rl.algorithms.table import Algorithm, algorithm_of
from lockstep.rl.chat.checks import check_settings, check_tool_calls, check_turns
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.config import Config, to_table
from lockstep.rl.data.held_out import held_out_prompts
from lockstep.rl.data.prompts import PromptSet
from lockstep.rl.data.rows import Rows
from lockstep.rl.data.tables import Table
from lockstep.rl.errors import UserError
from lockstep.rl.formats.peft_format import Adapter
from lockstep.rl.formats.run_checkpoint import checkpoint_paths
from lockstep.rl.pool import Pool
from lockstep.rl.redaction import hide_secrets
from lockstep.rl.rewards.scoring import prepare_environment, source_of
from lockstep.rl.rewards.weighted import Rewards
from lockstep.rl.samples import Prompt
from lockstep.rl.task.algorithm import Given, open_algorithm
from lockstep.rl.task.data import check_for_rewards, read_data
from lockstep.rl.task.environment import Environment, use_call_style
from lockstep.rl.task.model import PolicyModel, longest_prompt, open_model_and_chat
from lockstep.rl.task.tool_schemas import load_environment, schemas_of


@dataclass(frozen=True)
class UserCode:
    """Objects from the Python entry point. They go before the settings that would name them."""

    reward: Callable[..., Any] | tuple[Given, ...] = ()
    environment: Environment | type[Environment] | None = None
    agent: Callable[..., Any] | None = None
    advantage: Callable[..., Any] | None = None
    loss: Callable[..., Any] | None = None
    callbacks: tuple[Given, ...] = ()
    tables: Mapping[str, Table] = field(default_factory=dict)  # by what stands for each in the settings

    @property
    def affects_results(self) -> bool:
        """Whether it holds code that a run's results depend on."""
        given = (self.reward, self.environment, self.agent, self.advantage, self.loss)
        return any(code not in (None, ()) for code in given)


@dataclass(frozen=True)
class Task:
    """A run's model, prompts, rewards, environment or agent, and algorithm."""

    config: Config  # with the commits that were opened, and with --epochs as steps
    policy_model: PolicyModel
    chat: ChatFormat
    training: PromptSet | None  # None if the model is only evaluated
    eval_prompts: Mapping[str, list[Prompt]]
    environment: Environment | None
    agent: Agent | None
    rewards: Rewards
    algorithm: Algorithm
    pool: Pool
    context: int  # the longest prompt and response together
    eval_digests: Mapping[str, str]  # of each evaluation file's rows
    environment_imports: bytes  # stands for the user's files that the environment imports
    algorithm_sources: Mapping[str, bytes]  # likewise for the user's advantage and loss

    @property
    def prompts(self) -> PromptSet:
        assert self.training is not None
        return self.training

    @property
    def eval_sizes(self) -> dict[str, int]:
        return {name: len(prompts) for name, prompts in self.eval_prompts.items()}

    @property
    def has_images(self) -> bool:
        """Whether the data has any. An environment or an agent may bring others."""
        in_training = self.training is not None and any(part.has_images for part in self.training.rows.parts)
        return in_training or any(prompt.images for prompts in self.eval_prompts.values() for prompt in prompts)

    def digests(self) -> dict[str, str]:
        """Hashes of the inputs that can change under an unchanged setting, by the names that messages give them."""
        inputs = {
            "reward's file": self.rewards.source(),
            "reward's code": self.rewards.imported_sources(),
            **self.algorithm_sources,
        }
        if self.environment:
            inputs["environment"] = source_of(self.environment)
            inputs["environment's code"] = self.environment_imports
        if self.agent:
            inputs["agent's code"] = self.agent.source
        digests = {"training data": self.training.rows.digest} if self.training else {}
        digests |= {f"evaluation file {name}": digest for name, digest in self.eval_digests.items()}
        digests |= model_digests(self.policy_model, self.chat)
        digests |= tower_digests(self.policy_model) if self.has_images or self.config.images else {}
        digests |= {name: xxhash.xxh3_64_hexdigest(content) for name, content in inputs.items()}
        if urls := [spec for spec in self.config.reward if hide_secrets(spec) != spec]:
            digests["reward's URL"] = hashlib.sha256(" ".join(urls).encode()).hexdigest()[:4]  # too few to give it away
        return digests


@contextmanager
def open_task(
    config: Config, code: UserCode | None = None, with_weights: bool = True, held_out: Mapping[str, Rows] | None = None
) -> Iterator[Task]:
    """Open and check a run's inputs. The quick checks come first, and then the model, which may be a download.

    For the evaluations of SFT, `held_out` has the prompts of --eval-data, which it reads in its own way.
    """
    code = code or UserCode()
    named_environment = code.environment or config.environment
    named_agent = code.agent or config.agent
    _refuse_conflicts(config, bool(named_environment), bool(named_agent))
    with (
        Pool(config.reward_workers, config.reward_timeout) as pool,
        open_agent(named_agent) if named_agent else nullcontext() as agent,
    ):
        environment = load_environment(named_environment)
        environment_imports = prepare_environment(environment, named_environment, pool) if environment else b""
        rewards = _open_rewards(config, code, environment, bool(agent), pool)
        is_trained = bool(config.data)
        algorithm = algorithm_of(config)
        algorithm_sources: Mapping[str, bytes] = {}
        if is_trained:
            config = _with_something_to_learn(config, code, rewards.has_weight)
            advantage = code.advantage or config.advantage
            loss = code.loss or config.loss.function
            algorithm, algorithm_sources = open_algorithm(config, advantage, loss, config.has_teacher)
        rows, eval_files = (None, held_out) if held_out else read_data(config, code.tables)
        for source in (*(rows.parts if rows else ()), *eval_files.values()):
            check_for_rewards(source, rewards)
        eval_rows = {name: whole[: config.eval_prompts] for name, whole in eval_files.items()}

        has_trainer = is_trained or config.has_teacher or config.method == "sft"
        policy_model, chat = open_model_and_chat(
            config, has_trainer, with_weights, is_resumed=is_resumed(config), more_tools=schemas_of(environment)
        )
        model = policy_model.checkpoint
        longest = longest_prompt(config, model, chat)
        training = PromptSet(rows, chat, longest) if rows else None
        eval_sets = {name: PromptSet(own_rows, chat, longest) for name, own_rows in eval_rows.items()}
        training_sets = [training] if training else []
        if agent and chat.template is None:
            raise UserError("--agent needs a chat template, and the model has none.")
        prompt_sets = training_sets + list(eval_sets.values())
        _check_chat(chat, environment, bool(agent), prompt_sets)
        if agent:
            for part in (part for prompts in prompt_sets for part in prompts.rows.parts):
                check_images_fit_a_request(part)
        max_total = model.geometry.max_positions - config.max_new_tokens
        image_room = max((prompts.room_for_images(max_total) for prompts in prompt_sets), default=0)
        context = min(longest + image_room, max_total) + config.max_new_tokens
        if training:
            training.take(0, config.prompts_per_step, config.seed)  # refuses data that cannot fill a step
            if config.epochs:
                config = replace(config, steps=training.steps_for(config.epochs, config.prompts_per_step), epochs=None)
            rewards.set_length(config.steps, len(training.rows) / config.prompts_per_step)
        if policy_model.teacher:
            policy_model.teacher.check_room_for_images(context, image_room)
            config = replace(config, teacher_revision=policy_model.teacher.revision)
        eval_prompts = held_out_prompts(eval_sets, model.geometry.max_positions, config.max_new_tokens)
        yield Task(
            config=replace(config, revision=model.revision),
            policy_model=policy_model,
            chat=chat,
            training=training,
            eval_prompts=eval_prompts,
            environment=environment,
            agent=agent,
            rewards=rewards,
            algorithm=algorithm,
            pool=pool,
            context=context,
            eval_digests={name: own_rows.digest for name, own_rows in eval_rows.items()},
            environment_imports=environment_imports,
            algorithm_sources=algorithm_sources,
        )


def is_resumed(config: Config) -> bool:
    return config.out is not None and bool(checkpoint_paths(Path(config.out)))


def model_digests(model: PolicyModel, chat: ChatFormat) -> dict[str, str]:
    """Hash what a run's identity does not cover of the model: its chat format, its first adapter and its teacher."""
    inputs = {"chat template": str(chat.tokenizer.chat_template), "tokenizer": chat.tokenizer_digest()}
    if chat.tools:
        inputs["list of tools"] = repr(chat.tools)
    if model.given:
        inputs["starting adapter"] = Adapter(model.adapter.policy, model.given).digest()
    digests = {name: xxhash.xxh3_64_hexdigest(content.encode()) for name, content in inputs.items()}
    return digests | (model.teacher.digests() if model.teacher else {})


def tower_digests(model: PolicyModel) -> dict[str, str]:
    return {"vision tower": model.towers().digest()}


def _refuse_conflicts(config: Config, has_environment: bool, has_agent: bool) -> None:
    if has_environment and has_agent:
        raise UserError("--agent and --environment would both answer the model between its turns. Give one of them.")
    if (has_environment or has_agent) and config.partial_rollouts and config.data:
        raise UserError(
            f"--partial-rollouts cannot be used with an {'agent' if has_agent else 'environment'}: a checkpoint could "
            "not hold the state of an unfinished episode. Leave one of them out."
        )


def _check_chat(
    chat: ChatFormat, environment: Environment | None, has_agent: bool, prompt_sets: Sequence[PromptSet]
) -> None:
    """Refuse what the model would not be shown as it is meant. Tell the environment how the template writes calls."""
    check_settings(chat)
    if environment or has_agent:
        check_turns(chat)
    for prompts in prompt_sets:
        prompts.check_template()
    if chat.tools or any(row.tools for prompts in prompt_sets for row in prompts.rows.one_of_each_shape()):
        style = check_tool_calls(chat)
        if environment:
            use_call_style(environment, style)


def _open_rewards(
    config: Config, code: UserCode, environment: Environment | None, has_agent: bool, pool: Pool
) -> Rewards:
    if hasattr(environment, "reward"):
        if config.reward not in ((), Config.reward):
            specs = " ".join(map(hide_secrets, config.reward))
            raise UserError(f"The environment has a reward of its own, so leave out --reward {specs}.")
        if config.reward_weights:
            raise UserError("The environment has a reward of its own, so leave out --reward-weights.")
        pool.warm(environment)
        return Rewards.of_environment(pool)
    if not config.reward and not config.has_teacher and not has_agent:
        raise UserError("--reward needs at least one reward, unless there is a --teacher.")
    given = code.reward if isinstance(code.reward, tuple) else (code.reward,)
    rewards = Rewards(given or config.reward, config.reward_weights, pool, to_table(config))
    if has_agent:
        rewards.leave_to_agent()
    return rewards


def _with_something_to_learn(config: Config, code: UserCode, has_reward: bool) -> Config:
    """Refuse settings under which the rewards or the teacher would teach nothing. Turn off what needs a reward."""
    has_own_advantage = bool(code.advantage or config.advantage)
    has_own_loss = bool(code.loss or config.loss.function)
    only_distils_agent = bool(code.agent or config.agent) and config.has_teacher and not config.reward
    if has_reward:
        if config.samples_per_prompt == 1 and not (has_own_advantage or has_own_loss or only_distils_agent):
            raise UserError(
                "--samples-per-prompt must be at least 2 for the reward to count. To only watch it beside a teacher, "
                "pass --reward-weights 0."
            )
        if config.samples_per_prompt == 1 and algorithm_of(config).dynamic_sampling:
            raise UserError("Dynamic sampling would drop every group of one sample. Pass --dynamic-sampling false.")
        return config
    if not (config.has_teacher and config.teacher_coef) and not has_own_loss:
        raise UserError("No reward and no teacher has a weight, so there is nothing to learn from.")
    if config.dynamic_sampling or has_own_advantage:
        setting = "--advantage" if has_own_advantage else "--dynamic-sampling"
        raise UserError(f"{setting} compares rewards, and the run has none with a weight. Add a --reward.")
    return replace(config, dynamic_sampling=False) if algorithm_of(config).dynamic_sampling else config
