"""The SGLang side: the hooks, the served model, the sampler and the Ray actor. May import `rl`, never `trainer`."""
