"""Everything that the settings of supervised fine-tuning point to, opened and checked before any worker starts."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from lockstep.rl.chat.checks import check_settings
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.config import Config
from lockstep.rl.data.completion_layout import NoCompletions
from lockstep.rl.data.demonstrations import Demonstrations, read_demonstrations
from lockstep.rl.data.examples import Example, ExampleSet
from lockstep.rl.data.rows import Rows, read_rows
from lockstep.rl.data.tables import Source, Table
from lockstep.rl.datum import Datum
from lockstep.rl.errors import UserError
from lockstep.rl.task.data import check_held_out, check_image_key, image_options, sources_of
from lockstep.rl.task.model import PolicyModel, open_model_and_chat
from lockstep.rl.task.task import Task, UserCode, is_resumed, model_digests, open_task, tower_digests

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SupervisedTask:
    """A run's model and examples."""

    config: Config  # with the commit that was opened, and with --epochs as steps
    policy_model: PolicyModel
    chat: ChatFormat
    training: ExampleSet | None  # None if the model is only evaluated
    held_out: Mapping[str, list[Datum]]  # of each evaluation file that has completions
    eval_digests: Mapping[str, str]  # of each evaluation file
    eval_sizes: Mapping[str, int]  # the rows that are used of each
    rewarded: Task | None  # the evaluation files as prompts, if there is a reward to score responses with
    longest_example: int  # in tokens, of training and held-out rows

    @property
    def context(self) -> int:
        """The longest sequence."""
        return max(self.longest_example, self.rewarded.context if self.rewarded else 0)

    @property
    def has_images(self) -> bool:
        in_training = self.training is not None and any(part.rows.has_images for part in self.training.parts)
        in_held_out = any(datum.images for data in self.held_out.values() for datum in data)
        return in_training or in_held_out or (self.rewarded is not None and self.rewarded.has_images)

    @property
    def examples(self) -> ExampleSet:
        assert self.training is not None
        return self.training

    def digests(self) -> dict[str, str]:
        """Hashes of the inputs that can change under an unchanged setting, by the names that messages give them."""
        digests = self.rewarded.digests() if self.rewarded else model_digests(self.policy_model, self.chat)
        digests |= {f"evaluation file {name}": digest for name, digest in self.eval_digests.items()}
        digests |= tower_digests(self.policy_model) if self.has_images else {}
        return digests | {"training data": self.examples.digest}


def to_data(examples: Iterable[Example]) -> list[Datum]:
    return [
        Datum(sequence.prompt_tokens, sequence.response_tokens, mask=sequence.mask, images=example.images)
        for example in examples
        for sequence in example.sequences
    ]


@contextmanager
def open_supervised_task(
    config: Config, code: UserCode | None = None, with_weights: bool = True
) -> Iterator[SupervisedTask]:
    """Open and check a run's inputs. The data comes first, and then the model, which may be a download."""
    code = code or UserCode()
    if config.has_reward and not config.eval_data:
        what = "an agent" if config.agent else "a reward or an environment"
        raise UserError(f"In SFT {what} only scores --eval-data. Give that, or leave them out.")
    parts = _read(config, sources_of(config.data, code.tables), "train") if config.data else ()
    eval_rows, eval_parts = _read_held_out(config, code.tables, [part.rows for part in parts])
    check_image_key(config.image_key, [part.rows for part in parts], eval_rows.values())

    with ExitStack() as held:
        rewarded = None
        if config.has_reward:
            rewarded = held.enter_context(open_task(replace(config, data=()), code, with_weights, eval_rows))
            policy_model = rewarded.policy_model
            chat = rewarded.chat
        else:
            policy_model, chat = open_model_and_chat(
                config, is_trained=True, with_weights=with_weights, is_resumed=is_resumed(config)
            )
            check_settings(chat)

        max_positions = policy_model.checkpoint.geometry.max_positions
        max_length = min(config.max_length or max_positions, max_positions)
        training = ExampleSet(parts, chat, max_length) if parts else None
        held_out = {name: _held_out_data(part, chat, max_length) for name, part in eval_parts.items()}
        lengths = [datum.num_input_tokens + 1 for data in held_out.values() for datum in data]
        if training:
            survey = training.survey()
            lengths.append(survey.max_tokens)
            if survey.num_too_long:
                log.warning("%s rows have over %s tokens, and are skipped.", survey.num_too_long, max_length)
            if config.epochs:
                config = replace(config, steps=training.steps_for(config.epochs, config.batch_size), epochs=None)

        used = {name: eval_parts.get(name) or rows[: config.eval_prompts] for name, rows in eval_rows.items()}
        yield SupervisedTask(
            config=replace(config, revision=policy_model.checkpoint.revision),
            policy_model=policy_model,
            chat=chat,
            training=training,
            held_out=held_out,
            eval_digests={name: rows.digest for name, rows in used.items()},
            eval_sizes={name: len(rows) for name, rows in used.items()},
            rewarded=rewarded,
            longest_example=max(lengths, default=0),
        )


def _read(config: Config, sources: list[Source], split: str) -> tuple[Demonstrations, ...]:
    keys = (config.prompt_key, config.completion_key, config.label_key)
    return read_demonstrations(sources, *keys, split, config.prompt_template, image_options(config))


def _read_held_out(
    config: Config, tables: Mapping[str, Table], training: list[Rows]
) -> tuple[dict[str, Rows], dict[str, Demonstrations]]:
    """Read each evaluation file as prompts and as examples. With a reward, one may have only prompts."""
    prompts: dict[str, Rows] = {}
    examples: dict[str, Demonstrations] = {}
    for source in sources_of(config.eval_data, tables):
        try:
            (part,) = _read(config, [source], "test")
            rows = part.rows
            examples[rows.name] = part.head(config.eval_prompts)
        except NoCompletions:
            if not config.has_reward:
                raise
            keys = (config.prompt_key, config.label_key)
            rows = read_rows(source, *keys, "test", config.prompt_template, image_options(config))
        check_held_out(rows, training, taken_names=list(prompts))
        prompts[rows.name] = rows
    return prompts, examples


def _held_out_data(part: Demonstrations, chat: ChatFormat, max_length: int) -> list[Datum]:
    """Return all the rows' sequences, since a loss over the rows that happen to fit is not the file's."""
    examples = ExampleSet([part], chat, max_length)
    if num_too_long := examples.survey().num_too_long:
        raise UserError(
            f"{num_too_long:,} of the {len(part):,} rows of {part.rows.spec} have over {max_length:,} tokens, and in "
            "an evaluation every row counts. Remove them, or raise --max-length if the model has the positions."
        )
    return to_data(examples)
