"""The report's keys: what each is made of, and what it should reach. Names may have a shell's wildcards."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ratio:
    """How many times as fast a measurement of ours is as a peer."""

    ours: str
    peer: tuple[str, ...]  # the parts whose times add up. Of the measurements that match a part, the fastest counts.
    target: float | None = None
    without_lora: str | None = None  # stock SGLang's same rollout with no adapter
    rate: str | None = None  # a figure to compare in place of the seconds, of which more is better

    @property
    def names(self) -> list[str]:
        return [self.ours, *self.peer, *filter(None, [self.without_lora])]


@dataclass(frozen=True)
class Limit:
    """The most that a figure of ours may be."""

    ours: str
    figure: str
    limit: float | str  # or the measurement whose same figure is the limit

    @property
    def names(self) -> list[str]:
        return [self.ours, self.limit] if isinstance(self.limit, str) else [self.ours]


def _rollout(side: str, work: str, target: float | None = None, peer: str = "stock") -> Ratio:
    return Ratio(f"{side}/{work}", (f"{peer}_lora*/{work}",), target, without_lora=f"{peer}_bare*/{work}")


def _train(work: str, target: float | None = None) -> Ratio:
    return Ratio(f"ours_trainer/{work}", (f"peft/{work}",), target)


def _step(work: str, target: float) -> Ratio:
    return Ratio(f"ours_loop/{work}", (f"stock_lora*/{work}", f"peft/{work}", "stock_lora*/reload"), target)


RATIOS = {
    "rollout_64": _rollout("ours", "short_64", 2.0),
    "rollout_8": _rollout("ours", "short_8", 2.2),
    "rollout_thinking": _rollout("ours", "thinking"),
    "rollout_long_prompt": _rollout("ours", "long_prompt"),
    "rollout_packed_64": _rollout("ours_packed", "short_64", 1.0),
    "rollout_packed_8": _rollout("ours_packed", "short_8", 1.0),
    "rollout_moe_64": _rollout("ours_moe", "short_64", 1.0, peer="stock_moe"),
    "rollout_qwen3_64": _rollout("ours_qwen3", "short_64", 1.5, peer="stock_qwen3"),
    "rollout_qwen3_8": _rollout("ours_qwen3", "short_8", 1.5, peer="stock_qwen3"),
    "rollout_qwen3_bf16_64": _rollout("ours_qwen3_bf16", "short_64", peer="stock_qwen3"),
    "fp8_64": Ratio("ours_fp8/short_64", ("ours_bf16/short_64",), 1.0),
    "fp8_8": Ratio("ours_fp8/short_8", ("ours_bf16/short_8",), 1.0),
    "packed_64": Ratio("ours_packed/short_64", ("ours_expanded/short_64",), 1.0),
    "packed_8": Ratio("ours_packed/short_8", ("ours_expanded/short_8",), 1.0),
    "packed_moe_64": Ratio("ours_moe/short_64", ("ours_moe_bf16/short_64",), 1.0),
    "train": _train("short_64", 1.9),
    "train_thinking": _train("thinking"),
    "train_long_prompt": _train("long_prompt"),
    "step": _step("pairs", 2.0),
    "step_thinking": _step("thinking", 2.2),
    "step_long_prompt": _step("long_prompt", 4.0),
    "sft": Ratio("ours_sft/sft", ("peft/sft",), 1.5),
    "partial_rollouts": Ratio(
        "ours_loop/partial_rollouts", ("ours_loop/whole_rollouts",), 1.5, rate="tokens_per_second"
    ),
}
LIMITS = {
    "train_32000_seconds": Limit("ours_trainer/sequence_32000", "seconds", 2.2),
    "step_35b_seconds": Limit("ours_loop_35b/recipe", "seconds", 22),
    "train_gib": Limit("ours_trainer/short_64", "peak_gib", "peft/short_64"),
    "sync_seconds": Limit("ours_loop/pairs", "update_weights_seconds", 0.1),
    "start_seconds": Limit("ours_loop/start", "seconds", 60),
    "start_kernels_compiled": Limit("ours_loop/start", "kernels_compiled", 0),
}
