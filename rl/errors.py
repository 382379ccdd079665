"""The ways a run stops on purpose."""


class UserError(ValueError):
    """A mistake in the settings or the input files. The message names the cause and the fix."""


class RunError(RuntimeError):
    """A run cannot go on. Its last checkpoint is intact."""


class WorkerLost(RunError):
    """A worker died or hung. A replacement may succeed."""


class WorkerFailed(RunError):
    """A worker raised an exception, such as for lack of memory. A replacement would raise it too."""


class EncodingFailed(WorkerFailed):
    """The vision tower raised on one image. The other engines are not affected."""


class ExactnessError(RunError):
    """The trainer and the sampler disagree on a logprob."""


class SyncError(RunError):
    """An adapter did not reach the sampler whole."""
