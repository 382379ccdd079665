import json
import sys

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from launch import model_copies
from launch.placement import Placement
from rl.config import Config, RolloutConfig, TrainerConfig
from rl.errors import UserError
from tests.launch.isolated import Isolated

SIZES = st.sampled_from([1, 2, 4])


def layout(dp=1, tp=1, replicas=1, rollout_tp=1, **settings):
    return Config(
        trainer=TrainerConfig(dp=dp, tp=tp), rollout=RolloutConfig(replicas=replicas, tp=rollout_tp), **settings
    )


def test_one_gpu_is_shared_two_are_not_and_none_is_said():
    assert [str(Placement.choose(Config(), n, n)) for n in (0, 1, 2, 8)] == [
        "the CPU",
        "1 shared GPU",
        "2 GPUs",
        "2 GPUs",
    ]
    assert str(Placement.choose(Config(placement="shared"), 8, 8)) == "1 shared GPU"
    assert Placement.choose(Config(device="cpu"), 8, 8).device == "cpu"
    with pytest.raises(UserError, match="needs 1 GPU, and the Ray cluster has 0 free of 4"):
        Placement.choose(Config(), 4, 0)
    with pytest.raises(UserError, match=r"needs 6 GPUs \(2 to train and 4 to sample, apart\).* 5 free of 8"):
        Placement.choose(layout(2, 1, 2, 2, placement="separate"), 8, 5)


@given(dp=st.integers(1, 3), tp=SIZES, replicas=st.integers(1, 3), rollout_tp=SIZES, free=st.integers(1, 24))
def test_no_side_uses_a_gpu_twice_and_tensor_parallel_ranks_share_a_machine(dp, tp, replicas, rollout_tp, free):
    assume(free >= max(dp * tp, replicas * rollout_tp))
    placement = Placement.choose(layout(dp, tp, replicas, rollout_tp), free, free)
    trainer, sampler = (
        {(s.bundle, gpu) for s in side for gpu in s.gpus} for side in (placement.trainer, placement.replicas)
    )
    held = {(index, gpu) for index, bundle in enumerate(placement.bundles) for gpu in range(bundle["GPU"])}
    assert (len(trainer), len(sampler)) == (dp * tp, replicas * rollout_tp) and trainer | sampler == held
    assert bool(trainer & sampler) == placement.is_shared == (free < len(trainer) + len(sampler))
    assert all(seat.bundle == placement.trainer[rank // tp * tp].bundle for rank, seat in enumerate(placement.trainer))


ON_TWO_GPUS = """import json, os, time
from launch import cluster
start = cluster._init
cluster._init = lambda **options: start(num_gpus=2, **options)
with cluster.ray_cluster():
    from launch.crews import Crew, reserve
    from rl.config import Config, RolloutConfig, TrainerConfig
    found = {}
    for name, config in dict(
        apart=Config(), shared=Config(trainer=TrainerConfig(dp=2), rollout=RolloutConfig(tp=2)),
        many=Config(trainer=TrainerConfig(dp=3)), elsewhere=Config(trainer=TrainerConfig(resource="H100")),
    ).items():
        began = time.monotonic()
        try:
            with reserve(config, None, True) as site:
                crew = Crew(site, "worker", site.placement.trainer + site.placement.replicas, None)
                crew.hire()
                found[name] = [crew.run(rank, os.getenv, "CUDA_VISIBLE_DEVICES") for rank in range(len(crew.actors))]
                crew.dismiss()
        except ValueError as error:
            found[name] = [str(error), time.monotonic() - began]
json.dump(found, open("found.json", "w"))
"""


def test_workers_get_the_gpus_that_ray_gave_and_too_many_are_refused_in_seconds(tmp_path):
    with Isolated([sys.executable, "-c", ON_TWO_GPUS], tmp_path, CUDA_VISIBLE_DEVICES="2,3") as command:
        command.finish()
    found = json.loads((tmp_path / "found.json").read_text())
    assert sorted(found["apart"]) == sorted(found["shared"][:2]) == ["2", "3"] and found["shared"][2] == "2,3"
    assert "needs 3 GPUs" in found["many"][0] and "of 2" in found["many"][0] and found["many"][1] < 10
    assert "No machine has 1 GPU and H100" in found["elsewhere"][0] and found["elsewhere"][1] < 10


def test_a_model_is_copied_once_to_a_machine_that_lacks_it(models, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(model_copies, "PIECE_BYTES", 100_000)
    folder, calls = models("text"), []

    def elsewhere(function, *args):
        calls.append(function)
        return function(*(tmp_path / "absent" if arg == folder else arg for arg in args))

    assert model_copies.model_on(lambda function, *args: function(*args), folder) == folder
    copy = model_copies.model_on(elsewhere, folder)
    assert all(
        (copy / name).read_bytes() == (folder / name).read_bytes() for name in ("config.json", "model.safetensors")
    )
    calls.clear()
    assert model_copies.model_on(elsewhere, folder) == copy and len(calls) == 1
