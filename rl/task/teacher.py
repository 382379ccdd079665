"""Opens the model that a policy is distilled from, and checks that it can score the policy's tokens."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from lockstep.rl.chat.tokenizer import Codec
from lockstep.rl.config import PolicyConfig
from lockstep.rl.datum import Datum
from lockstep.rl.errors import UserError
from lockstep.rl.formats.adapter_folder import check_adapter_folder, load_adapter
from lockstep.rl.formats.base_check import TEACHER_FLAGS, check_base
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.hub import open_model
from lockstep.rl.formats.peft_format import Adapter
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.geometry import read_geometry
from lockstep.rl.model.names import factor_name
from lockstep.rl.vision.records import FIRST_IMAGE_TOKEN

NO_ADAPTER = Adapter(AdapterSpec({}), {})


@dataclass(frozen=True)
class Teacher:
    name: str  # of its base, as the user gave it
    checkpoint: Checkpoint
    adapter: Adapter
    shares_base: bool  # `checkpoint` is the student's, and so is the memory that holds it
    revision: str | None = None  # the commit of a --teacher from the hub

    def digests(self) -> dict[str, str]:
        """Hash all that decides the teacher's logprobs, by names for a message."""
        return {"teacher": self.checkpoint.digest(), "teacher's adapter": self.adapter.digest()}

    def readable(self, datum: Datum) -> Datum:
        """Put the teacher's last id for any that only pads the student's larger embedding, and has no text."""
        last = self.checkpoint.geometry.vocab_size - 1
        if max(datum.prompt_tokens.max(), datum.response_tokens.max()) <= last:
            return datum
        prompt, response = (
            np.where(tokens < FIRST_IMAGE_TOKEN, np.minimum(tokens, last), tokens)
            for tokens in (datum.prompt_tokens, datum.response_tokens)
        )
        return Datum(prompt, response, mask=datum.mask, images=datum.images)

    def check_room_for_images(self, context: int, num_image_tokens: int) -> None:
        """Refuse a context that the data's images have made too long. That of the text was checked at the opening."""
        max_positions = self.checkpoint.geometry.max_positions
        if max_positions < context:
            raise UserError(
                f"--teacher {self.name} has {max_positions} positions, and a prompt with its response may have "
                f"{context} tokens, {num_image_tokens} of them for images. "
                "Lower --max-image-pixels, --max-prompt-tokens or --max-new-tokens."
            )

    def __str__(self) -> str:
        geometry = self.checkpoint.geometry
        base = f"{geometry.family.architecture}, {geometry.num_layers} layers"
        if self.shares_base:
            base = "the student's own copy of the base"
        num_parameters = self.adapter.spec.num_parameters
        adapter = f"an adapter of {num_parameters:,} parameters" if num_parameters else "no adapter"
        return f"{self.name}: {base}, with {adapter}"


def open_teacher(config: PolicyConfig, student: Checkpoint, start: Adapter, with_weights: bool) -> Teacher | None:
    """Open --teacher and --teacher-adapter, if there are any. `start` is the student's --adapter, or has no tensors."""
    if config.teacher_revision and not config.teacher:
        raise UserError("--teacher-revision needs --teacher. Without that, the teacher's base is the student's.")
    if not config.has_teacher:
        return None
    adapter_folder = Path(config.teacher_adapter) if config.teacher_adapter else None
    if adapter_folder:  # before the model, which may be a download
        check_adapter_folder(adapter_folder)

    checkpoint = student
    revision = None
    if config.teacher:
        accept = partial(_check_suitability, config, student)
        checkpoint = open_model(config.teacher, with_weights, config.teacher_revision, "--teacher", accept)
        revision = checkpoint.revision
    adapter = NO_ADAPTER
    if adapter_folder:
        check_base(adapter_folder, checkpoint, config.other_base, TEACHER_FLAGS)
        adapter = load_adapter(adapter_folder, checkpoint)

    shares_base = _is_same_model(checkpoint, student)
    if shares_base and _effect_of(adapter) == _effect_of(start):
        raise UserError(
            "The teacher is the model that the student starts as, so it has nothing to teach. "
            "Name another checkpoint with --teacher, or another adapter with --teacher-adapter."
        )
    name = config.teacher or str(config.model)
    return Teacher(name, student if shares_base else checkpoint, adapter, shares_base, revision)


def _check_suitability(config: PolicyConfig, student: Checkpoint, folder: Path) -> None:
    """Refuse a teacher that cannot read all that the student may write. That takes only its small files."""
    if folder == student.folder:
        return
    geometry = read_geometry(folder)
    context = min(config.max_prompt_tokens + config.max_new_tokens, student.geometry.max_positions)
    if geometry.max_positions < context:
        raise UserError(
            f"--teacher {config.teacher} has {geometry.max_positions} positions, and a prompt with its response may "
            f"have {context} tokens. Lower --max-prompt-tokens or --max-new-tokens."
        )

    own_tokens = _tokens_by_id(student.folder)
    teachers_tokens = _tokens_by_id(folder)
    differing = [id_ for id_, token in own_tokens.items() if teachers_tokens.get(id_) != token]
    if differing:
        first = min(differing)
        theirs = repr(teachers_tokens[first]) if first in teachers_tokens else "no token"
        raise UserError(
            f"--teacher {config.teacher} has another vocabulary than --model, so it cannot score that one's tokens. "
            f"{len(differing):,} of {len(own_tokens):,} ids differ: "
            f"{first} is {own_tokens[first]!r} to the student, and {theirs} to the teacher."
        )
    if max(own_tokens) >= geometry.vocab_size:
        raise UserError(
            f"The tokenizer in {folder} has the id {max(own_tokens)}, and --teacher only {geometry.vocab_size} tokens. "
            "They do not belong together."
        )


def _tokens_by_id(folder: Path) -> dict[int, str]:
    return {id_: token for token, id_ in Codec(folder).backend.get_vocab(with_added_tokens=True).items()}


def _is_same_model(one: Checkpoint, other: Checkpoint) -> bool:
    """Whether both have the same weights. All of their bytes are read only if a sample of them agrees."""
    if one.folder == other.folder:
        return True
    if not (one.has_weights and other.has_weights):
        return False
    return one.geometry == other.geometry and one.fingerprint() == other.fingerprint() and one.has_weights_of(other)


def _effect_of(adapter: Adapter) -> str | None:
    """A digest of what an adapter adds to its base, or None if that is nothing, as with a fresh one."""
    factors = (adapter.tensors.get(factor_name(module, "lora_B")) for module in adapter.spec.policy.modules)
    return adapter.digest() if any(factor is not None and factor.any() for factor in factors) else None
