import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.rl.kernels import ops, reference
from lockstep.rl.kernels.backend import for_device
from tests.rl.kernels.support import noise, relative_error

QWEN_VOCABULARY = 248320


def test_temperature_divides_the_logits(device):
    inputs = torch.tensor([[2.0, 1, 0]]), torch.tensor([0.5]), torch.tensor([0])
    got = for_device(device).token_logprobs(*(t.to(device) for t in inputs))
    assert float(got) == pytest.approx(-0.1429, abs=1e-4)


def test_logprobs_match_fp64_and_rows_are_independent(device):
    logits = 4 * noise(device, 9, QWEN_VOCABULARY, dtype=torch.float32)
    backend = for_device(device)
    temperatures = torch.full((9,), 0.7, device=device)
    tokens = torch.arange(9, device=device) * 31039
    got = backend.token_logprobs(logits, temperatures, tokens)
    assert (got - reference.token_logprobs(logits.double(), temperatures, tokens)).abs().max() < 1e-5
    alone = [
        backend.token_logprobs(*row) for row in zip(*(t.split(1) for t in (logits, temperatures, tokens)), strict=True)
    ]
    assert torch.equal(got, torch.cat(alone))


def test_the_draw_is_gumbel_max_over_seed_and_position(device):
    logits = noise(device, 32, 9000, dtype=torch.float32)
    seeds = (1 << 62) + torch.arange(32) // 2
    positions = torch.arange(32) % 2
    got = for_device(device).draw(logits, torch.full((32,), 0.7, device=device), seeds.to(device), positions.to(device))
    gumbel = torch.stack([reference.gumbel_noise(int(s), int(p), 9000) for s, p in zip(seeds, positions, strict=True)])
    assert got.tolist() == (logits.cpu() / 0.7 + gumbel).argmax(1).tolist()
    assert len(set(got.tolist())) > 28


@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_draws_follow_the_softmax(device, varied):
    count = 40000
    logits = torch.tensor([2.0, 1, 0, -1, -4, -torch.inf], device=device)
    keys = {"seeds": torch.full((count,), 5), "positions": torch.full((count,), 5), varied: torch.arange(count)}
    temperatures = torch.full((count,), 1.3, device=device)
    tokens = for_device(device).draw(logits.expand(count, -1), temperatures, *(t.to(device) for t in keys.values()))
    seen = tokens.bincount(minlength=6)
    expected = count * (logits / 1.3).softmax(0)
    assert seen[5] == 0
    assert ((seen - expected).square() / expected)[:5].sum() < 18.5  # chi-squared, 4 degrees of freedom, p = 0.001


def test_the_chunk_size_changes_no_logprob_and_the_gradient_matches_fp64(device):
    hidden = noise(device, 50, 64).requires_grad_()
    head = noise(device, 5000, 64, seed=1) / 4
    tokens = torch.arange(50, device=device) * 7
    seed = noise(device, 50, seed=2, dtype=torch.float32)
    got = ops.token_logprobs(hidden, head, tokens, 0.7, chunk=16)
    assert torch.equal(got, ops.token_logprobs(hidden, head, tokens, 0.7))
    wide = hidden.detach().double().requires_grad_()
    wanted = reference.token_logprobs(wide @ head.double().T, torch.full((50,), 0.7, device=device), tokens)
    assert relative_error(*torch.autograd.grad(got, hidden, seed), *torch.autograd.grad(wanted, wide, seed)) < 0.005


class PeakBytes(TorchDispatchMode):
    """The most bytes that tensors made under this mode held at once."""

    def __init__(self):
        super().__init__()
        self.live = {}
        self.peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor):
            storage = out.untyped_storage()
            self.live = {key: entry for key, entry in self.live.items() if not entry[0].expired()}
            self.live[storage.data_ptr()] = torch.multiprocessing.reductions.StorageWeakRef(storage), storage.nbytes()
            self.peak = max(self.peak, sum(size for _, size in self.live.values()))
        return out


def test_logits_memory_does_not_grow_with_the_tokens(device):
    chunk = 32
    head = noise(device, QWEN_VOCABULARY, 16)

    def peak(num_tokens):
        hidden = noise(device, num_tokens, 16).requires_grad_()
        with PeakBytes() as memory:
            ops.token_logprobs(hidden, head, torch.arange(num_tokens, device=device), 1.0, chunk).sum().backward()
        return memory.peak

    short = peak(2 * chunk)
    long = peak(8 * chunk)
    assert chunk * QWEN_VOCABULARY * 4 < short <= long < 1.01 * short
