"""`verify` on SmolLM2, and on copies whose files were altered, which both readers misread alike."""

import json

import pytest
import torch

from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.hub import locate
from lockstep.rl.verify.synthetic import is_synthetic
from tests.models import edited_copy
from tests.rl.verify.support import FORMATS, rounded_copy, verify

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def smollm2():
    try:
        return locate(SMOLLM2)
    except UserError as error:
        pytest.skip(f"needs {SMOLLM2} from the hub: {error}")


def test_a_trained_model_passes(smollm2, device):
    verdict = verify(SMOLLM2, device)
    assert verdict.problems == []
    assert verdict.measurements.perplexity.bits_per_byte == pytest.approx(0.693, abs=0.005)
    assert verdict.measurements.logprob_gap < 0.03
    assert "not judged" not in str(verdict)


@pytest.mark.slow
def test_a_rope_theta_that_is_too_small_fails_although_the_perplexity_is_good(smollm2, device, tmp_path):
    verdict = verify(edited_copy(smollm2, tmp_path / "m", rope_theta=1e4), device)
    assert verdict.measurements.perplexity.bits_per_byte < 0.7
    (problem,) = verdict.problems
    assert "rope_theta is too small" in problem


@pytest.mark.slow
@pytest.mark.parametrize("theta", [1e6, 1e7])
def test_a_rope_theta_that_is_too_large_fails(smollm2, device, tmp_path, theta):
    (problem,) = verify(edited_copy(smollm2, tmp_path / "m", rope_theta=theta), device).problems
    assert "a tenth of its rope_theta" in problem


@pytest.mark.slow
@pytest.mark.parametrize("quant", FORMATS)
def test_int4_passes_and_fails_with_shifted_zeros(smollm2, device, tmp_path, quant):
    assert verify(rounded_copy(smollm2, tmp_path / "good", quant), device).problems == []
    zeros, perplexity = verify(rounded_copy(smollm2, tmp_path / "bad", quant, shift=1), device).problems
    assert "their zeros are not stored as quantization_config says" in zeros
    assert "transformers does no better" in perplexity


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["fp8", "fp8-dynamic"])
def test_fp8_passes_and_costs_the_model_little(smollm2, device, tmp_path, quant):
    verdict = verify(rounded_copy(smollm2, tmp_path / "m", quant), device)
    assert verdict.problems == []
    assert verdict.measurements.perplexity.bits_per_byte == pytest.approx(0.693, abs=0.02)


@pytest.mark.slow
def test_a_tokenizer_with_another_models_ids_fails(smollm2, device, tmp_path):
    path = edited_copy(smollm2, tmp_path / "m") / "tokenizer.json"
    tokenizer = json.loads(path.read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    words = sorted(vocabulary, key=vocabulary.get)[300:]
    vocabulary.update(zip(words, [vocabulary[word] for word in [*words[1:], words[0]]], strict=True))
    path.write_text(json.dumps(tokenizer))
    (problem,) = verify(path.parent, device).problems
    assert "bits per byte" in problem


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.norm.weight"])
def test_a_trained_model_with_a_redrawn_tensor_is_still_judged(smollm2, tmp_path, name):
    def redraw(tensors):
        tensors[name].normal_(generator=torch.Generator().manual_seed(0))

    assert not is_synthetic(Checkpoint(edited_copy(smollm2, tmp_path / "m", redraw)))
