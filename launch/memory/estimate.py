"""A memory plan as the user reads it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    """In GiB on the fullest device, with every response at full length."""

    peak: float
    least: float  # with one request at a time, and the smallest pass
    available: float
    weights: float
    fixed: float  # the processes, the adapter and its optimizer
    caches: float  # with the sampler's passes
    activations: float
    trainer: float  # with its weights and its adapter, as in `perf/trainer_peak_memory_gib`
    sampler: float
    takes_turns: bool
    max_batch: int  # 0 without a sampler
    full_length_batch: int  # the requests that fit if all are at full length, and share no prompt
    tokens_per_batch: int
    recomputed_layers: int
    offloads: bool
    teacher: float | None = None  # its weights and its adapter, which `trainer` includes
    tower: float | None = None  # the vision tower with its process and one image, if the plan makes room for it
    without_staleness: "Estimate | None" = None  # if --max-staleness costs requests or recompute

    def __str__(self) -> str:
        users = []
        if self.max_batch:
            users.append(f"caches {self.caches}")
        if self.tokens_per_batch:
            users.append(f"activations {self.activations}")
        room = (" in turns with " if self.takes_turns else " and ").join(users)
        lines = [
            f"{self.peak} GiB of {self.available}, and {self.least} at least",
            f"weights {self.weights}; processes and adapter {self.fixed}; {room}",
            self._work(),
        ]
        if self.teacher is not None:
            lines.append(f"the teacher adds {self.teacher} to the trainer's weights and adapter")
        if self.tower is not None:
            lines.append(f"the vision tower adds {self.tower}")
        if self.without_staleness:
            lines.append(f"--max-staleness keeps both in memory at once. Without it: {self.without_staleness._work()}")
        return "\n".join(lines)

    def _work(self) -> str:
        parts = []
        if self.max_batch:
            fewer = f" ({self.full_length_batch} at full length)" if self.full_length_batch < self.max_batch else ""
            parts.append(f"{self.max_batch} requests at a time{fewer}")
        if self.tokens_per_batch:
            parts.append(
                f"micro-batches of {self.tokens_per_batch:,} tokens, recomputing {self.recomputed_layers} layers"
            )
        return "; ".join(parts) + (" from inputs on the host" if self.offloads else "")
