import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.config import RolloutConfig
from lockstep.rl.errors import UserError
from lockstep.rl.model.geometry import parse_geometry
from lockstep.rollout import server_args as settings
from lockstep.rollout.draw import narrow
from tests.models import CONFIGS

GEOMETRY = parse_geometry(CONFIGS["text"])
TOKEN_BYTES = 2 * 2 * 32 * 2
STATE_BYTES = 3 * (4 * 32 * 64 * 4 + 384 * 3 * 2)


@pytest.mark.parametrize(("capability", "says_blackwell"), [((10, 0), True), ((12, 0), True), ((9, 0), False)])
def test_flashinfer_is_switched_to_triton_with_the_reason(caplog, capability, says_blackwell):
    config = RolloutConfig(attention_backend="flashinfer")
    sizes = settings.CacheSizes(8, 1000, 0)
    assert settings.engine_arguments(GEOMETRY, config, sizes, capability, 1.0)["attention_backend"] == "triton"
    assert "Switching from flashinfer" in caplog.text and ("Blackwell" in caplog.text) == says_blackwell


def test_the_default_backend_logs_nothing(caplog):
    assert settings.attention_backend("auto", (10, 0), hybrid=True) == "triton" and not caplog.text


@given(budget=st.integers(4 << 20, 1 << 28), context=st.integers(10, 4000), max_batch=st.integers(1, 256))
def test_the_caches_fit_the_budget_and_one_whole_sample(budget, context, max_batch):
    sizes = settings.size_caches(GEOMETRY, RolloutConfig(max_batch=max_batch), context, budget, weight_bytes=1 << 20)
    assert 1 <= sizes.max_batch <= max_batch and sizes.num_tokens > context
    assert (1 << 20) + sizes.num_tokens * TOKEN_BYTES + sizes.max_batch * 5 * STATE_BYTES <= budget


def test_too_little_memory_or_cache_is_explained():
    with pytest.raises(UserError, match=r"--rollout\.memory-fraction"):
        settings.size_caches(GEOMETRY, RolloutConfig(), 100, budget=1 << 20, weight_bytes=1 << 20)
    with pytest.raises(UserError, match="at least 108"):
        settings.size_caches(GEOMETRY, RolloutConfig(cache_tokens=50), 100, budget=1 << 30, weight_bytes=0)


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
