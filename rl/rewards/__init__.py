"""Rewards: the built-in ones, one to a file, and `scoring`, which finds and calls any reward."""
