"""The algorithm, the model's arithmetic and the run's files. Imports neither Megatron nor SGLang."""
