import pytest
import torch

from lockstep.rl.config import RolloutConfig
from lockstep.rl.model.geometry import parse_geometry
from lockstep.rollout import server_args as settings
from lockstep.rollout.draw import narrow
from lockstep.rollout.sizing import SamplerSizing
from tests.models import CONFIGS

GEOMETRY = parse_geometry(CONFIGS["text"])


@pytest.mark.parametrize(("capability", "says_blackwell"), [((10, 0), True), ((12, 0), True), ((9, 0), False)])
def test_flashinfer_is_switched_to_triton_with_the_reason(caplog, capability, says_blackwell):
    config = RolloutConfig(attention_backend="flashinfer")
    plan = SamplerSizing(GEOMETRY, config, 100).largest()
    assert settings.engine_arguments(GEOMETRY, config, plan, capability, 1.0)["attention_backend"] == "triton"
    assert "Switching from flashinfer" in caplog.text and ("Blackwell" in caplog.text) == says_blackwell


def test_the_default_backend_logs_nothing(caplog):
    assert settings.attention_backend("auto", (10, 0), hybrid=True) == "triton" and not caplog.text


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [
        (9, 1.0, [0, 1, 2, 3]),
        (9, 0.6, [1, 2]),
        (9, 0.75, [0, 1, 2]),
        (3, 1.0, [0, 1, 2]),
        (2, 0.55, [1]),
        (1, 1.0, [1]),
    ],
)
def test_top_k_then_top_p(top_k, top_p, kept):
    logits = torch.tensor([[0.15, 0.4, 0.3, 0.15]]).log()
    narrowed = narrow(logits, torch.ones(1), torch.tensor([top_k]), torch.tensor([top_p]))[0]
    assert narrowed.isfinite().nonzero()[:, 0].tolist() == kept and torch.equal(narrowed[kept], logits[0, kept])
