"""The layers stacked without Megatron, as the sampler runs them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rl.kernels.records import Sequences
from rl.model.layers import Norm, Pools, add_residual, mixer_class, mlp_class
from rl.model.weights import Weights


class Layer(nn.Module):
    def __init__(self, weights: Weights, index: int) -> None:
        super().__init__()
        key = f"decoder.layers.{index}"
        self.input_layernorm = Norm(weights, f"{key}.input_layernorm")
        self.self_attention = mixer_class(weights, index)(weights, f"{key}.self_attention")
        self.pre_mlp_layernorm = Norm(weights, f"{key}.pre_mlp_layernorm")
        self.mlp = mlp_class(weights)(weights, f"{key}.mlp")

    def forward(self, x: Tensor, sequences: Sequences, pools: Pools | None) -> Tensor:
        x = add_residual(self.self_attention(self.input_layernorm(x), sequences, pools), x)
        return add_residual(self.mlp(self.pre_mlp_layernorm(x)), x)


class Decoder(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.embedding = weights.tensor("embedding.word_embeddings.weight", torch.bfloat16)
        self.layers = nn.ModuleList(Layer(weights, index) for index in range(weights.geometry.num_layers))
        self.final_layernorm = Norm(weights, "decoder.final_layernorm")
        self.head = self.embedding if weights.geometry.tied else weights.tensor("output_layer.weight", torch.bfloat16)

    def forward(self, tokens: Tensor, sequences: Sequences, pools: Sequence[Pools] | None = None) -> Tensor:
        """The hidden states that `head` turns into logits."""
        x = self.embedding[tokens]
        for index, layer in enumerate(self.layers):
            x = layer(x, sequences, pools[index] if pools else None)
        return self.final_layernorm(x)
