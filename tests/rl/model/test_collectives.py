"""The layers with their sums split, on either back end: the ranks take turns on one device."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import pytest
import torch

from lockstep.rl.formats.weights import Weights
from lockstep.rl.kernels.ops import sort_pairs
from lockstep.rl.kernels.records import Routes, Sequences
from lockstep.rl.model.collectives import Ranks, add_in_order
from lockstep.rl.model.decoder import Decoder
from lockstep.rl.model.projection import projections
from tests.models import CONFIGS, EVERYTHING, make_model, model_spec, random_adapter, random_tokens
from tests.rl.kernels.support import relative_error

REAL_HEADS = dict(head_dim=256, linear_key_head_dim=128, linear_value_head_dim=128, num_attention_heads=8)


@dataclass
class Table:
    """Only the rank that holds `turn` computes."""

    barrier: threading.Barrier
    turn: threading.Lock = field(default_factory=threading.Lock)
    laid: dict = field(default_factory=dict)

    def exchange(self, rank, own):
        self.laid[rank] = own
        self.turn.release()
        try:
            self.barrier.wait()
            everyone = [self.laid[other] for other in range(self.barrier.parties)]
            self.barrier.wait()
        finally:
            self.turn.acquire()
        return everyone


@dataclass(frozen=True)
class InTurn(Ranks):
    table: Table | None = None

    def sum_parts(self, parts):
        return add_in_order(torch.cat(self.table.exchange(self.tp_rank, parts)))

    def route(self, x, choices, num_experts, run):
        routes = sort_pairs(choices, num_experts)
        count = num_experts // self.ep_size
        done = run(x, Routes(routes.order, routes.starts[self.ep_rank * count :][: count + 1]))
        everyone = torch.stack(self.table.exchange(self.ep_rank, done))
        return everyone[choices.flatten() // count, torch.arange(len(done), device=x.device)]


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    config = CONFIGS["wide-moe"] | REAL_HEADS | dict(shared_expert_intermediate_size=512)
    return replace(model_spec(make_model(tmp_path_factory.mktemp("ranks") / "m", config, "awq"), EVERYTHING), split=4)


def hidden_states(spec, device, lengths, ranks=None, with_gradients=False):
    decoder = Decoder(Weights(spec, device, ranks))
    adapter = random_adapter(spec)
    for projection in projections(decoder):
        projection.load_adapter(adapter)
        projection.add_masters()
    with torch.set_grad_enabled(with_gradients):
        hidden = decoder(torch.tensor(random_tokens(sum(lengths)), device=device), Sequences.whole(lengths, device))
    if not with_gradients:
        return hidden
    hidden[:, ::2].float().square().sum().backward()
    return {name: master.grad for projection in projections(decoder) for name, master in projection.masters().items()}


@pytest.mark.parametrize(("tp", "storage"), [(2, "expanded"), (4, "packed")])
def test_ranks_give_the_bits_of_one_with_the_same_split(spec, device, tp, storage):
    table = Table(threading.Barrier(tp, timeout=200))

    def share(rank, lengths):
        with table.turn:
            try:
                return hidden_states(replace(spec, storage=storage), device, lengths, InTurn(rank, tp, rank, tp, table))
            except BaseException:
                table.barrier.abort()
                raise

    for lengths in ([1, 1, 1], [1, 63, 65, 170]):
        whole = hidden_states(replace(spec, storage="expanded"), device, lengths)
        with ThreadPoolExecutor(tp) as pool:
            assert all(torch.equal(found, whole) for found in pool.map(share, range(tp), [lengths] * tp))


def test_a_split_changes_only_last_bits_of_values_and_gradients(spec, device):
    specs = [replace(spec, storage="expanded", split=split) for split in (4, 1)]
    assert 0 < relative_error(*(hidden_states(one, device, [1, 63, 65, 170]) for one in specs)) < 0.05
    split, plain = (hidden_states(one, device, [1, 63, 65, 170], with_gradients=True) for one in specs)
    errors = sorted(relative_error(split[name], gradient) for name, gradient in plain.items())
    assert errors[len(errors) // 2] < 0.1 and errors[-1] < 0.3
