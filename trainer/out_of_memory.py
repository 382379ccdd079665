"""Does a pass again under a smaller plan when memory runs out."""

import gc
import logging
from collections.abc import Callable, Sequence

import torch

from lockstep.rl.datum import Datum
from lockstep.rl.errors import RunError
from lockstep.rl.memory.plans import OutOfMemory
from lockstep.rl.memory.usage import is_out_of_memory
from lockstep.trainer.forward_backward import PassRunner

log = logging.getLogger(__name__)

SHRINKING = "The trainer ran out of memory, and does the same work again with less."


def within_memory[T](
    passes: PassRunner, attempt: Callable[[], T], data: Sequence[Datum], take_back: Callable[[], None] | None = None
) -> T:
    """Call `attempt`, which runs passes over the data, until it fits. A trainer that takes turns then frees its room.

    `take_back` undoes what a failed attempt has added to the gradients. Only a backward pass has one.

    The next call begins with the whole plan again. Otherwise its gradient would depend on what this process has seen,
    and a resumed run would differ from an unbroken one.
    """
    first_plan = passes.plan
    try:
        while True:
            try:
                return attempt()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                _shrink(passes, data, error, has_backward=take_back is not None)
            gc.collect()  # the failed pass's activations
            if take_back:
                take_back()
    finally:
        passes.plan = first_plan
        if passes.plan.takes_turns:
            torch.cuda.empty_cache()


def _shrink(passes: PassRunner, data: Sequence[Datum], error: RuntimeError, has_backward: bool) -> None:
    lengths = [datum.num_input_tokens for datum in data]
    largest = max(pack.num_tokens for packs in passes.packs(data, range(len(data))) for pack in packs)
    plan = passes.sizing.shrunk(passes.plan, largest, max(lengths), has_backward)
    if plan is None:
        raise RunError(
            f"The trainer ran out of memory on one sample of {max(lengths) + 1} tokens. See whether another program "
            f"has taken some of the GPU, or lower --max-new-tokens.\n{error}"
        ) from None
    if passes.config.num_ranks > 1:  # the others are waiting for this one in an exchange
        raise OutOfMemory(SHRINKING, plan) from None
    log.warning(SHRINKING)
    passes.plan = plan
