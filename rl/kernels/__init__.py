"""Batch-invariant kernels: `ops` is what layers call, `backend` the contract that `cpu` and `gpu` implement.

Imports nothing else from this project.
"""
