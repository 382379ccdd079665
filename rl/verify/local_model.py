"""The checkpoint in Lockstep's own reading and arithmetic, loaded one layer at a time."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from lockstep.rl.encoding.inputs import ImageInputs
from lockstep.rl.formats.peft_format import Adapter
from lockstep.rl.formats.weights import Weights
from lockstep.rl.kernels import ops
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model.decoder import Layer
from lockstep.rl.model.embedding import embed
from lockstep.rl.model.layers import Norm, add_residual
from lockstep.rl.model.names import EMBEDDING_KEY, FINAL_NORM_KEY, HEAD_KEY
from lockstep.rl.model.projection import projections


@dataclass(frozen=True)
class BlockRun:
    """What went into one of a layer's norms, its attention or its MLP, and what came out."""

    name: str  # as transformers has it
    input: Tensor
    output: Tensor


class LocalModel:
    """Runs a model in this process, to the bits of `Decoder`. Hidden states are [tokens, hidden] in bf16."""

    def __init__(self, weights: Weights, adapter: Adapter) -> None:
        self.weights = weights
        self.adapter = adapter

    def embed(self, tokens: Tensor, images: ImageInputs | None) -> Tensor:
        return embed(self.weights.tensor(EMBEDDING_KEY), tokens, images.rows_on(tokens.device) if images else None)

    def run_layer(self, index: int, hidden: Tensor, images: ImageInputs | None) -> tuple[Tensor, list[BlockRun]]:
        """Load a layer and return its output, with the runs of its four blocks."""
        is_attention = self.weights.geometry.is_attention(index)
        layer = Layer(self.weights, f"decoder.layers.{index}", is_attention)
        for projection in projections(layer):
            projection.load_adapter(self.adapter.tensors)
        runs: list[BlockRun] = []
        _record(layer.self_attention, "self_attn" if is_attention else "linear_attn", runs)
        _record(layer.mlp, "mlp", runs)
        sequences = Sequences.whole([len(hidden)], hidden.device)
        if images:
            sequences = replace(sequences, rotary_offsets=images.offsets_on(hidden.device))
        after_attention, mlp_output = layer(hidden, update=None, sequences=sequences, pools=None)
        attention, mlp = runs
        return add_residual(mlp_output, after_attention), [
            BlockRun("input_layernorm", hidden, attention.input),
            attention,
            BlockRun("post_attention_layernorm", after_attention, mlp.input),
            mlp,
        ]

    def final_norm(self, hidden: Tensor) -> Tensor:
        return Norm(self.weights, FINAL_NORM_KEY)(hidden)

    def logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The logprob of each position's target, from hidden states after the final norm."""
        head = self.weights.tensor(EMBEDDING_KEY if self.weights.geometry.tied else HEAD_KEY)
        return ops.token_logprobs(hidden, head, targets, temperature=1.0)


def _record(block: nn.Module, name: str, runs: list[BlockRun]) -> None:
    block.register_forward_hook(lambda _, inputs, output: runs.append(BlockRun(name, inputs[0], output)))
