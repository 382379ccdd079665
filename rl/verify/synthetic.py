"""Recognizes the random checkpoints of `lockstep synth` and the demo, which have no perplexity to judge.

They carry no mark, and a mark could be copied into a real model's folder. So the weights decide, and only two that no
quantization, rotary setting or tokenizer has a say in: the embedding and the final norm.
"""

import torch

from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.model.names import EMBEDDING_KEY, FINAL_NORM_KEY

SAMPLED_ROWS = 4096
SAMPLED_CHANNELS = 256
MAX_CORRELATION = 1.5  # as a multiple of what chance gives
MIN_FRACTION_OF_A_SIGN = 0.2


def is_synthetic(checkpoint: Checkpoint) -> bool:
    """Whether the embedding is white noise and the final norm's gains have either sign, as `synth` draws them.

    Training leaves neither, and a model that transformers has initialized anew has only the first.
    """
    return _has_gains_of_either_sign(checkpoint) and _has_white_embedding(checkpoint)


def _has_gains_of_either_sign(checkpoint: Checkpoint) -> bool:
    name, _ = checkpoint.names.trunk[f"{FINAL_NORM_KEY}.weight"].only_part()
    offset = 1 if checkpoint.geometry.family.zero_centred_norms else 0
    gains = checkpoint.tensor(name, "cpu").float() + offset
    negative_fraction = (gains < 0).float().mean().item()
    return MIN_FRACTION_OF_A_SIGN < negative_fraction < 1 - MIN_FRACTION_OF_A_SIGN


def _has_white_embedding(checkpoint: Checkpoint) -> bool:
    """Whether the channels are uncorrelated. Over n rows, independent ones have a mean squared cosine of 1 / n."""
    name, _ = checkpoint.names.trunk[EMBEDDING_KEY].only_part()
    sample = checkpoint.tensor(name, "cpu")[:SAMPLED_ROWS, :SAMPLED_CHANNELS].float()
    channels = sample / sample.norm(dim=0)
    cosines = channels.T @ channels
    between_channels = cosines[~torch.eye(len(cosines), dtype=torch.bool)]
    return between_channels.square().mean().item() * len(sample) < MAX_CORRELATION
