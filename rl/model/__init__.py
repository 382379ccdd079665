"""Checkpoints, adapters and the layers' arithmetic, shared by the trainer and the sampler."""
