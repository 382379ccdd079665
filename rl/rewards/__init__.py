"""Rewards: the built-in ones, one to a file, and `scoring`, which finds any reward and calls it in the pool."""
