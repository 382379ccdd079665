"""From recipes, flags and keywords to a checked `Config`."""
