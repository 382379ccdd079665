"""The layers stacked without Megatron, as the sampler runs them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model.layers import Attention, GatedDeltaNet, Norm, Pools, join_for_mtp, mlp_class
from lockstep.rl.model.names import MTP_KEY
from lockstep.rl.model.weight_source import WeightSource


class Layer(nn.Module):
    def __init__(self, weights: WeightSource, key: str, is_attention: bool) -> None:
        super().__init__()
        self.input_layernorm = Norm(weights, f"{key}.input_layernorm")
        self.self_attention = (Attention if is_attention else GatedDeltaNet)(weights, f"{key}.self_attention")
        self.pre_mlp_layernorm = Norm(weights, f"{key}.pre_mlp_layernorm")
        self.mlp = mlp_class(weights)(weights, f"{key}.mlp")

    def forward(
        self, x: Tensor, update: Tensor | None, sequences: Sequences, pools: Pools | None
    ) -> tuple[Tensor, Tensor]:
        """Its input and its output are each `x + update`: the norm that follows a sum does it in passing."""
        x, normed = self.input_layernorm.of_sum(x, update)
        x, normed = self.pre_mlp_layernorm.of_sum(x, self.self_attention(normed, sequences, pools))
        return x, self.mlp(normed)


class Decoder(nn.Module):
    def __init__(self, weights: WeightSource) -> None:
        super().__init__()
        g = weights.geometry
        self.embedding = weights.tensor("embedding.word_embeddings.weight", torch.bfloat16)
        self.layers = nn.ModuleList(
            Layer(weights, f"decoder.layers.{i}", g.is_attention(i)) for i in range(g.num_layers)
        )
        self.final_layernorm = Norm(weights, "decoder.final_layernorm")
        self.head = self.embedding if g.tied else weights.tensor("output_layer.weight", torch.bfloat16)

    def forward(self, tokens: Tensor, sequences: Sequences, pools: Sequence[Pools] | None = None) -> Tensor:
        """The hidden states that `head` turns into logits."""
        x = self.embedding[tokens]
        update = None
        for index, layer in enumerate(self.layers):
            x, update = layer(x, update, sequences, pools[index] if pools else None)
        return self.final_layernorm.of_sum(x, update)[1]


class MtpHead(nn.Module):
    """Guesses the decoder's next hidden state. It shares the decoder's embedding and head."""

    def __init__(self, weights: WeightSource) -> None:
        super().__init__()
        self.enorm = Norm(weights, f"{MTP_KEY}.enorm")
        self.hnorm = Norm(weights, f"{MTP_KEY}.hnorm")
        self.eh_proj = weights.projection(f"{MTP_KEY}.eh_proj")
        self.mtp_model_layer = Layer(weights, f"{MTP_KEY}.mtp_model_layer", is_attention=True)
        self.final_layernorm = Norm(weights, f"{MTP_KEY}.final_layernorm")

    def forward(self, embedded: Tensor, hidden: Tensor, sequences: Sequences, pools: Pools | None = None) -> Tensor:
        x, update = self.mtp_model_layer(join_for_mtp(self, embedded, hidden), None, sequences, pools)
        return self.final_layernorm.of_sum(x, update)[1]

    def remember(self, embedded: Tensor, hidden: Tensor, sequences: Sequences, pools: Pools) -> None:
        """What `forward` leaves in the cache. With one layer, that takes neither its attention nor its MLP."""
        layer = self.mtp_model_layer
        assert isinstance(layer.self_attention, Attention)
        layer.self_attention.remember(layer.input_layernorm(join_for_mtp(self, embedded, hidden)), sequences, pools)
