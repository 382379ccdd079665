"""The demo: a tiny model that learns to sort digits, with no download."""
