"""The Megatron-core side: layer specs, the training step and the Ray actor. May import `rl`, never `rollout`."""
