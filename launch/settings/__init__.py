"""From recipes, flags and keywords to a checked `Config`. It may import `rl`, but nothing that loads torch."""
