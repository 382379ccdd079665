"""Whether a layout suits a model and a run, before any worker starts."""

import math

from lockstep.rl.config import Config
from lockstep.rl.errors import UserError
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.geometry import Geometry
from lockstep.rl.model.sharding import check_tensor_parallel, require_divides


def check_layout(config: Config, g: Geometry, adapter: AdapterSpec, with_trainer: bool) -> None:
    check_tensor_parallel("--rollout.tp", config.rollout.tp, g, with_experts=True)
    if config.split:
        widths = {
            "attention channels": g.heads.num_groups * g.heads.per_group * g.heads.dim,
            "MLP channels": g.mlp_size,
        }
        require_divides("--split", config.split, widths | ({"value channels": g.delta.value_width} if g.delta else {}))
    if not with_trainer:
        return
    t = config.trainer
    check_tensor_parallel("--trainer.tp", t.tp, g, with_experts=False)
    require_divides("--trainer.pp", t.pp, {"layers": g.num_layers})
    if t.ep > 1 and g.experts is None:
        raise UserError(f"--trainer.ep {t.ep} shares experts out, and the model has none.")
    require_divides("--trainer.ep", t.ep, {"experts": g.experts.count} if g.experts else {})
    stages = {int(module.split("layers.")[1].split(".")[0]) * t.pp // g.num_layers for module in adapter.modules}
    if len(stages) < t.pp:
        raise UserError(f"With --trainer.pp {t.pp}, {t.pp - len(stages)} stages would have no adapted module to train.")


def split_of(config: Config, stored: int | None = None) -> int:
    """The one asked for, or else the run's, or else the fewest parts that both sides can share out."""
    fewest = math.lcm(config.trainer.tp if config.data else 1, config.rollout.tp)
    if (split := config.split or stored or fewest) % fewest:
        whose = f"--split is {split}" if config.split else f"The run cuts its sums into {split} parts"
        raise UserError(
            f"{whose}, which --trainer.tp {config.trainer.tp} and --rollout.tp {config.rollout.tp} cannot share out. "
            f"Pass --split {math.lcm(split, fewest)}; it changes the last bits of the logprobs from there on."
        )
    return split
