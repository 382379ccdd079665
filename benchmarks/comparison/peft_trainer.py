"""The training peer: transformers with PEFT and FLA."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.comparison.profiles import Profile, profile_calls
from benchmarks.comparison.timing import timed_on
from benchmarks.comparison.workload import RANK, Figures, Model
from benchmarks.comparison.works import Work

# The limits of a micro-batch, with which the 4B model fits 80 GB without recompute.
MAX_SEQUENCES = 8
MAX_TOKENS = 8704  # with the padding
MAX_RESPONSE_TOKENS = 6144  # each has a row of logits


@dataclass(frozen=True)
class MicroBatch:
    """Sequences padded on the right. No token attends to later ones, so they need no mask."""

    tokens: Tensor  # [sequences, positions]
    rows: Tensor  # the positions that predict a response token, as indices into the flattened tokens

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]], prompt_length: int, device: str) -> "MicroBatch":
        tokens = pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True)
        positions = torch.arange(tokens.numel()).view_as(tokens)
        rows = [positions[index, prompt_length - 1 : len(sequence) - 1] for index, sequence in enumerate(sequences)]
        return cls(tokens.to(device), torch.cat(rows).to(device))


def group_by_length(work: Work) -> list[list[int]]:
    """Divide a work's samples into micro-batches, the longest first, so that there is little padding."""
    lengths = work.response_lengths
    batches: list[list[int]] = []
    for index in sorted(range(work.num_samples), key=lambda index: -lengths[index]):
        if batches and _fits(work, [*batches[-1], index]):
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def _fits(work: Work, members: Sequence[int]) -> bool:
    lengths = [work.response_lengths[index] for index in members]
    num_tokens = len(members) * (work.prompt_length + max(lengths))
    return len(members) <= MAX_SEQUENCES and num_tokens <= MAX_TOKENS and sum(lengths) <= MAX_RESPONSE_TOKENS


class Peft:
    """All in bf16, adapter included, with no recompute and no optimizer. Only response rows reach the head."""

    def __init__(self, model: Model, tune_fla: bool, first_work: Work) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM, Qwen3_5TextConfig
        from transformers.models.qwen3_5 import modeling_qwen3_5

        from lockstep.rl.kernels.gpu.backward import pin_fla

        self.model = model
        if model.device == "cuda":
            assert modeling_qwen3_5.chunk_gated_delta_rule is not None, "it would run without FLA"
            if not tune_fla:
                pin_fla()
        with torch.device(model.device):
            base = AutoModelForCausalLM.from_config(Qwen3_5TextConfig(**model.config["text_config"], use_cache=False))
        lora = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=list(model.targets))
        adapted = get_peft_model(base.bfloat16(), lora, autocast_adapter_dtype=False).train()
        self.network: Any = adapted.get_base_model()
        self.seen_shapes: set[torch.Size] = set()
        self._train(self.micro_batches(first_work)[:1])
        torch.cuda.empty_cache()

    def run(self, work: Work) -> Figures:
        """Time the forward and backward passes."""
        batches = self._warm_up(work)
        with timed_on(self.model.device) as figures:
            self._train(batches)
        num_tokens = sum(batch.tokens.numel() for batch in batches)
        return figures | {"micro_batches": len(batches), "padding_share": 1 - work.num_tokens() / num_tokens}

    def profile(self, work: Work) -> Profile:
        profile = profile_calls(partial(self._train, self._warm_up(work)), self.model.device)
        torch.cuda.empty_cache()
        return profile

    def micro_batches(self, work: Work) -> list[MicroBatch]:
        pairs = zip(work.prompts(self.model.num_ids), work.responses(self.model.num_ids), strict=True)
        sequences = [prompt + response for prompt, response in pairs]
        return [
            MicroBatch.of([sequences[index] for index in members], work.prompt_length, self.model.device)
            for members in group_by_length(work)
        ]

    def logprobs(self, batch: MicroBatch) -> Tensor:
        """Return the logprobs of the response tokens, one sequence after the other."""
        hidden = self.network.model(batch.tokens).last_hidden_state
        logits = self.network.lm_head(hidden.flatten(0, 1).index_select(0, batch.rows))
        targets = batch.tokens.flatten()[batch.rows + 1]
        return logits.log_softmax(-1, dtype=torch.float32).gather(1, targets[:, None])[:, 0]

    def _warm_up(self, work: Work) -> list[MicroBatch]:
        """Tune the kernels for each new shape, take back the memory that other sides used, and return the batches."""
        batches = self.micro_batches(work)
        new = {batch.tokens.shape: batch for batch in batches if batch.tokens.shape not in self.seen_shapes}
        self._train([*new.values(), max(batches, key=lambda batch: batch.tokens.numel())])
        return batches

    def _train(self, batches: Sequence[MicroBatch]) -> None:
        for batch in batches:
            self.logprobs(batch).sum().backward()
            self.seen_shapes.add(batch.tokens.shape)
