"""What `lockstep verify` measures, and how it judges that."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.encoding.towers import Tower
from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.model.geometry import read_json
from lockstep.rl.verify.comparison import Gap, compare
from lockstep.rl.verify.local_model import LocalModel
from lockstep.rl.verify.perplexity import Perplexity, measure_perplexity, text_tokens
from lockstep.rl.verify.picture import MAX_PIXELS, show_picture
from lockstep.rl.verify.reference import Reference
from lockstep.rl.verify.rotary import RotaryFit, probe_distance, three_readings
from lockstep.rl.verify.synthetic import is_synthetic
from lockstep.rl.verify.updates import lockstep_updates, update_gaps

MAX_TOKENS = 512  # the whole text, unless the tokenizer has a token for each byte
MAX_LOGPROB_GAP = 0.25  # in nats, on average
MAX_UPDATE_GAP = 1e-3
MAX_INT4_MEAN = 0.75  # in steps of the grid; zeros that are off by one move it by 1
REPORT_IT = "Lockstep misreads this checkpoint. Do not train on it, and please report this with its config.json."


@dataclass(frozen=True)
class Measurements:
    is_synthetic: bool  # the weights are random, so the perplexity means nothing
    perplexity: Perplexity
    reference_perplexity: Perplexity  # transformers', in fp32
    logprob_gap: float  # the mean absolute difference between the two
    caption_gap: float | None  # the same for the text after the picture, if that was shown
    blindness: str | None  # why it was not, though config.json has a vision tower
    is_chaotic: bool  # rounding alone can make that gap large, as in a broken model or under random routers
    block_gaps: list[Gap]
    update_gaps: Mapping[str, float]  # to PEFT, for each adapted weight
    int4_means: Mapping[str, float]
    transposed_scales: list[str]
    rotary: RotaryFit | None  # None unless the model can read

    def problems(self) -> list[str]:
        """List what is wrong: first with Lockstep's reading, then with the files."""
        found = [
            self._update_problem(),
            self._gap_problem(),
            self._int4_problem(),
            self._fp8_problem(),
            self._perplexity_problem(),
            self.rotary.problem if self.rotary else None,
        ]
        return [problem for problem in found if problem]

    def rows(self) -> dict[str, str]:
        """The figures as text, by their label."""
        rows = {"Perplexity": str(self.perplexity)}
        if self.is_synthetic:
            rows["Perplexity"] += "; not judged, since these are the random weights of synth or the demo"
        largest = max(self.block_gaps, key=lambda gap: gap.size)
        rows["transformers"] = str(self.reference_perplexity)
        rows["Logprob gap"] = f"{self.logprob_gap:.4f} on average"
        rows["Block gap"] = f"at most {largest.size:.2%}, in {largest.block}"
        if self.caption_gap is not None:
            rows["Image"] = f"the logprob gap after it is {self.caption_gap:.4f} on average"
        if self.blindness:
            rows["Image"] = f"not run. {self.blindness}"
        if self.update_gaps:
            update_gap = max(self.update_gaps.values())
            rows["Adapter"] = f"its {len(self.update_gaps):,} updates are within {update_gap:.2%} of PEFT's"
        if self.int4_means:
            mean = max(map(abs, self.int4_means.values()))
            rows["int4"] = f"each module's mean weight is within {mean:.2f} steps of zero"
        if self.rotary:
            rows["Rotary"] = str(self.rotary)
        return rows

    def _update_problem(self) -> str | None:
        for name, gap in self.update_gaps.items():
            if not gap <= MAX_UPDATE_GAP:
                return f"Lockstep and PEFT read the adapter differently: their updates of {name} are {gap:.1%} apart."
        return None

    def _gap_problem(self) -> str | None:
        for gap in self.block_gaps:
            if not math.isfinite(gap.size):
                return f"{gap.block} is the first block whose output is not finite. Its weights may be damaged."
            if gap.departs:
                found = f"by {gap.size:.1%} where rounding explains {gap.limit:.1%}"
                return f"{gap.block} is the first block that departs from transformers, {found}. {REPORT_IT}"
        for which, size in {"logprobs": self.logprob_gap, "logprobs after an image": self.caption_gap or 0}.items():
            if not self.is_chaotic and not size <= MAX_LOGPROB_GAP:
                return f"The {which} differ from transformers' by {size:.2f} on average. {REPORT_IT}"
        return None

    def _int4_problem(self) -> str | None:
        for module, mean in self.int4_means.items():
            if abs(mean) > MAX_INT4_MEAN:
                found = f"The int4 weights of {module} have a mean of {mean:+.2f} steps and not 0"
                return f"{found}, so their zeros are not stored as quantization_config says. Use another quantization."
        return None

    def _fp8_problem(self) -> str | None:
        if not self.transposed_scales:
            return None
        found = f"The scales in {self.transposed_scales[0]} fit their codes far better when they are transposed"
        return f"{found}, so they are not stored as [outputs, inputs]. Use another quantization."

    def _perplexity_problem(self) -> str | None:
        problem = self.perplexity.problem
        if self.is_synthetic or problem is None:
            return None
        if self.reference_perplexity.problem is None:
            return problem
        suspects = "the adapter, weights" if self.update_gaps else "the weights"
        return f"{problem} transformers does no better, so {suspects}, config.json and tokenizer do not fit together."


def measure(model: LocalModel, reference: Reference, chat: ChatFormat) -> Measurements:
    """Run the built-in text through both sides, and after it the picture, if the model can see."""
    checkpoint = model.weights.checkpoint
    max_positions = checkpoint.geometry.max_positions
    tokens = text_tokens(chat, min(MAX_TOKENS, max_positions))
    synthetic = is_synthetic(checkpoint)
    distance = probe_distance(max_positions, len(tokens))
    tower, blindness = _open_tower(checkpoint)
    picture = show_picture(tokens, tower, reference, chat) if tower else None
    sequence = picture.tokens if picture else torch.tensor(tokens, device=reference.device)
    positions = picture.reference_positions if picture else torch.arange(len(tokens))
    readings = reference.rotary(positions) if synthetic else three_readings(reference, positions, len(tokens), distance)

    comparison = compare(model, reference, sequence, readings, picture)
    text = slice(len(tokens) - 1)
    logprobs = comparison.logprobs[text]
    expected = comparison.reference_logprobs[0, text]
    differences = (comparison.logprobs - comparison.reference_logprobs[0]).abs()
    reference_perplexity = measure_perplexity(chat, tokens, expected.tolist())
    can_read = not synthetic and reference_perplexity.problem is None
    return Measurements(
        is_synthetic=synthetic,
        perplexity=measure_perplexity(chat, tokens, logprobs.tolist()),
        reference_perplexity=reference_perplexity,
        logprob_gap=differences[text].mean().item(),
        caption_gap=differences[picture.rows.stop :].mean().item() if picture else None,
        blindness=blindness,
        is_chaotic=checkpoint.geometry.experts is not None if synthetic else not can_read,
        block_gaps=comparison.gaps,
        update_gaps=update_gaps(lockstep_updates(model.adapter), reference.updates),
        int4_means=reference.stored.int4_means(),
        transposed_scales=reference.stored.transposed_scales,
        rotary=RotaryFit.of(comparison.reference_logprobs[:, text], distance) if can_read else None,
    )


def _open_tower(checkpoint: Checkpoint) -> tuple[Tower | None, str | None]:
    """The model's vision tower, or why the one in its config cannot be used. It can still be trained on text."""
    if not read_json(checkpoint.folder / "config.json").get("vision_config"):
        return None, None
    try:
        return Tower.open(checkpoint, MAX_PIXELS), None
    except UserError as error:
        return None, str(error)
