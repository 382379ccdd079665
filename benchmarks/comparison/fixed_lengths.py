"""`lockstep train`, with responses of given lengths. A random model would end them at random, or never.

    python -m benchmarks.comparison.fixed_lengths LENGTH,LENGTH,... train [flags]

The n-th request of each step gets the n-th length and no stop token, as stock SGLang's does with `ignore_eos`.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle
from typing import Any
from unittest import mock

from lockstep.launch import cli
from lockstep.launch.commands import train
from lockstep.launch.start import running_workers
from lockstep.rl.protocols import Completion, OnTokens, Request


def main(lengths: Sequence[int], arguments: Sequence[str] | None = None) -> int:
    """Wrap the sampler once it runs. Importing its class would import Ray before the command has configured it."""
    next_lengths = cycle(lengths)

    @contextmanager
    def workers_with_fixed_lengths(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with running_workers(*args, **kwargs) as workers:
            assert workers.sampler is not None
            sample = workers.sampler.sample

            async def sample_to_length(request: Request, on_tokens: OnTokens | None = None) -> Completion:
                params = replace(request.params, max_new_tokens=next(next_lengths), stop_tokens=())
                return await sample(replace(request, params=params), on_tokens)

            with mock.patch.object(workers.sampler, "sample", sample_to_length):
                yield workers

    with mock.patch.object(train, "running_workers", workers_with_fixed_lengths):
        return cli.main(arguments)


if __name__ == "__main__":
    sys.exit(main([int(length) for length in sys.argv.pop(1).split(",")]))
