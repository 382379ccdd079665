"""Runs the user's code in worker processes, where a time limit can stop it. Imports nothing heavy."""

from lockstep.rl.pool.dispatch import CallFailed, Pool

__all__ = ["CallFailed", "Pool"]
