"""The weight-sync service, which takes the adapter from the trainer's Megatron keys to the sampler's serving names."""
