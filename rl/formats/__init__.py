"""The files that hold weights: Hugging Face checkpoints, quantization, PEFT adapters, a run's checkpoints, exports.

It may import `rl.chat`, `rl.model` and the layers below them.
"""
