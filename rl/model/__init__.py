"""The model's geometry, names and arithmetic, shared by the trainer and the sampler. It reads no weights itself."""
