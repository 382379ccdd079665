"""A speculative step must be one CUDA graph. This much of that can be checked without a GPU."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch

from lockstep.rl.config import MAX_DRAFTS
from lockstep.rl.formats.weights import Weights
from lockstep.rl.kernels import ops
from lockstep.rl.kernels.gpu import convolution, delta
from lockstep.rl.kernels.gpu.tiles import attention_tile_for
from lockstep.rl.model.decoder import Decoder, MtpHead
from lockstep.rollout.speculation.step import Requests, Speculator
from tests.dry_card import DRY, dry_card, dry_zeros
from tests.models import EVERYTHING, model_spec, with_mtp
from tests.rl.kernels.dry_runs import empty_pools


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("config", "num_drafts", "split"), [("vision", 3, 1), ("moe", 1, 2)])
@torch.no_grad()
def test_a_step_never_waits_for_the_card_and_leaves_states_to_the_replay(models, config, num_drafts, split, compiles):
    spec = model_spec(models(config, "awq+mtp"), EVERYTHING if config == "moe" else ("all-linear",), storage="packed")
    whole = torch.empty(5, dtype=torch.int32, device=DRY)
    real = torch.empty(5, device=DRY)
    requests = Requests(whole.long(), whole.long(), whole.new_empty(5, 700), whole, real, whole.long(), whole, real)
    with dry_card(compiles) as launches:
        weights = Weights(replace(with_mtp(spec), split=split), DRY)
        g = weights.geometry
        decoder = Decoder(weights)
        head = MtpHead(weights)
        pools = [empty_pools(g, layer) for layer in range(g.num_layers)]
        logits = partial(ops.logits, head=decoder.head)
        speculator = Speculator(decoder, head, logits, pools, pools[-1], num_drafts, dry_zeros)
        tokens, logprobs, counts = speculator.step(requests)
    assert (tokens.shape, logprobs.shape, counts.shape) == ((5, num_drafts + 1), (5, num_drafts + 1), (5,))
    names = Counter(launch.name for launch in launches)
    assert names["_delta_rule"] == 2 * (g.num_layers - g.num_attention_layers)
    assert names["_attention"] == g.num_attention_layers + num_drafts
    assert not any(launch.arguments.get("KEEPS_STATE") for launch in launches)
    assert not {launch.kernel for launch in launches} & {convolution._convolve_step, delta._delta_step}


@pytest.mark.parametrize(
    ("num_pairs", "num_requests", "pairs"), [(32, 1, 16), ((MAX_DRAFTS + 1) * 8, 4, 16), (32, 64, 128), (99, 1, 128)]
)
def test_the_drafts_of_few_requests_share_out_their_keys_as_a_plain_step_does(num_pairs, num_requests, pairs):
    with dry_card():
        tile = attention_tile_for(num_pairs, 4 * num_requests, 16, 256, DRY)
    assert (tile.pairs, tile.splits > 1) == (pairs, pairs == 16)
