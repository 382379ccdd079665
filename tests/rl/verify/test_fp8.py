"""`verify` on FP8 checkpoints: good files pass, and scales that are read or stored wrongly fail."""

from dataclasses import replace

import pytest

from lockstep.rl.errors import UserError
from lockstep.rl.formats.quantization.float8 import Fp8Format
from tests.models import CONFIGS, edited_copy, make_model
from tests.rl.formats.test_fp8 import FORMS, as_compressed_blocks, stack_experts
from tests.rl.verify.support import first_departure, verify


@pytest.fixture(scope="module")
def square(tmp_path_factory):
    """Its q_proj and o_proj have 4 x 4 blocks, so their scales have the right shape either way round."""
    config = CONFIGS["qwen3"] | {"hidden_size": 512, "num_hidden_layers": 1}
    return make_model(tmp_path_factory.mktemp("square") / "m", config, "fp8")


@pytest.mark.parametrize(("config", "quant"), [("text", "fp8-dynamic"), ("qwen2", "fp8")])
def test_each_form_passes(models, device, config, quant):
    verdict = verify(models(config, quant), device)
    assert verdict.problems == []
    assert 0 < verdict.measurements.logprob_gap < 0.02


@pytest.mark.parametrize("quant", FORMS)
def test_stacked_experts_pass(models, tmp_path, quant):
    assert verify(edited_copy(models("qwen3-moe", quant), tmp_path / "m", stack_experts)).problems == []


def test_compressed_tensors_partial_blocks_pass(models, tmp_path):
    assert verify(as_compressed_blocks(models("qwen2", "fp8"), tmp_path / "m")).problems == []


def test_scales_that_are_read_transposed_fail(square, monkeypatch):
    unpack = Fp8Format.unpack

    def transposed(self, tensors):
        scales = tensors[self.SCALES]
        return unpack(self, tensors | {self.SCALES: scales.mT.contiguous().view(scales.shape)})

    monkeypatch.setattr(Fp8Format, "unpack", transposed)
    assert first_departure(verify(square)) == "layers.0.self_attn"


def test_scales_that_are_read_as_divisors_fail(square, monkeypatch):
    unpack = Fp8Format.unpack

    def inverted(*arguments):
        weight = unpack(*arguments)
        return replace(weight, scales=1 / weight.scales)

    monkeypatch.setattr(Fp8Format, "unpack", inverted)
    assert first_departure(verify(square)) == "layers.0.self_attn"


def test_scales_that_are_stored_wrongly_fail_although_both_readers_would_agree(square, tmp_path):
    name = "model.layers.0.self_attn.o_proj.weight_scale_inv"
    assert verify(square).problems == []
    transposed = edited_copy(square, tmp_path / "a", lambda tensors: tensors[name].copy_(tensors[name].T.clone()))
    (problem,) = verify(transposed).problems
    assert "o_proj.weight_scale_inv fit their codes far better when they are transposed" in problem
    with pytest.raises(UserError, match=r"o_proj: its weight_scale_inv holds .* may be inverted"):
        verify(edited_copy(square, tmp_path / "b", lambda tensors: tensors[name].reciprocal_()))
