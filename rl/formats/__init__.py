"""The files that hold weights: Hugging Face checkpoints, quantization, PEFT adapters, a run's checkpoints, exports."""
