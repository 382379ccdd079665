"""The model's geometry, names and arithmetic, shared by the trainer and the sampler.

It reads no weights itself, and imports only `rl.kernels` and the small modules at the top of `rl`.
"""
