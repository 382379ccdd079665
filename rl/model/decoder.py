"""The layers stacked without Megatron, as the sampler runs them."""

from collections.abc import Sequence

from torch import Tensor, nn

from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model.embedding import ImageRows, embed
from lockstep.rl.model.layers import Attention, GatedDeltaNet, Norm, Pools, join_for_mtp, mlp_class
from lockstep.rl.model.names import EMBEDDING_KEY, FINAL_NORM_KEY, HEAD_KEY, MTP_KEY
from lockstep.rl.model.weight_source import WeightSource


class Layer(nn.Module):
    def __init__(self, weights: WeightSource, key: str, is_attention: bool) -> None:
        super().__init__()
        self.input_layernorm = Norm(weights, f"{key}.input_layernorm")
        mixer_class = Attention if is_attention else GatedDeltaNet
        self.self_attention = mixer_class(weights, f"{key}.self_attention")
        self.pre_mlp_layernorm = Norm(weights, f"{key}.pre_mlp_layernorm")
        self.mlp = mlp_class(weights)(weights, f"{key}.mlp")

    def forward(
        self, x: Tensor, update: Tensor | None, sequences: Sequences, pools: Pools | None
    ) -> tuple[Tensor, Tensor]:
        """Run the layer on `x + update`, and return its output as two terms too. The next norm's kernel adds them."""
        x, normed = self.input_layernorm.add_and_norm(x, update)
        mixed = self.self_attention(normed, sequences, pools)
        x, normed = self.pre_mlp_layernorm.add_and_norm(x, mixed)
        return x, self.mlp(normed)


class Decoder(nn.Module):
    def __init__(self, weights: WeightSource) -> None:
        super().__init__()
        geometry = weights.geometry
        self.embedding = weights.tensor(EMBEDDING_KEY)
        self.layers = nn.ModuleList(
            Layer(weights, f"decoder.layers.{index}", geometry.is_attention(index))
            for index in range(geometry.num_layers)
        )
        self.final_layernorm = Norm(weights, FINAL_NORM_KEY)
        self.head = self.embedding if geometry.tied else weights.tensor(HEAD_KEY)

    def forward(
        self,
        tokens: Tensor,
        sequences: Sequences,
        pools: Sequence[Pools] | None = None,
        images: ImageRows | None = None,
    ) -> Tensor:
        """Compute the normed hidden states that `head` turns into logits."""
        x = embed(self.embedding, tokens, images)
        update = None
        for index, layer in enumerate(self.layers):
            x, update = layer(x, update, sequences, pools[index] if pools else None)
        _, normed = self.final_layernorm.add_and_norm(x, update)
        return normed


class MtpHead(nn.Module):
    """Predicts the decoder's next hidden state. It uses the decoder's embedding and head."""

    def __init__(self, weights: WeightSource) -> None:
        super().__init__()
        self.enorm = Norm(weights, f"{MTP_KEY}.enorm")
        self.hnorm = Norm(weights, f"{MTP_KEY}.hnorm")
        self.eh_proj = weights.projection(f"{MTP_KEY}.eh_proj")
        self.mtp_model_layer = Layer(weights, f"{MTP_KEY}.mtp_model_layer", is_attention=True)
        self.final_layernorm = Norm(weights, f"{MTP_KEY}.final_layernorm")

    def forward(self, embedded: Tensor, hidden: Tensor, sequences: Sequences, pools: Pools | None = None) -> Tensor:
        joined = join_for_mtp(self, embedded, hidden)
        x, update = self.mtp_model_layer(joined, None, sequences, pools)
        _, normed = self.final_layernorm.add_and_norm(x, update)
        return normed

    def fill_cache(self, embedded: Tensor, hidden: Tensor, sequences: Sequences, pools: Pools) -> None:
        """Store the keys and values that `forward` would, without running the layer's attention or its MLP."""
        layer = self.mtp_model_layer
        assert isinstance(layer.self_attention, Attention)
        normed = layer.input_layernorm(join_for_mtp(self, embedded, hidden))
        layer.self_attention.fill_cache(normed, sequences, pools)
