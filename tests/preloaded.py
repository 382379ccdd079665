"""What the fork server of `tests.hosts` imports once, so that a host on a CPU starts at once instead of in 15 s."""

import gc
import multiprocessing
import os
import warnings
from importlib import import_module
from types import SimpleNamespace

from lockstep.rollout import actor
from lockstep.rollout.patches import scheduler_processes as spare

os.environ.update(actor.ENVIRONMENT, OMP_WAIT_POLICY="PASSIVE")
warnings.simplefilter("ignore", UserWarning)
import_module("lockstep.rollout.engine")
import_module("lockstep.trainer.trainer")
gc.freeze()

# A new host has no threads yet, so it can fork SGLang's schedulers. The tests with Ray spawn them, as a run does.
spare.multiprocessing = SimpleNamespace(get_context=lambda _: multiprocessing.get_context("fork"))
