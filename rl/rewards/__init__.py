"""Rewards: the built-in ones, one to a file, and `scoring`, which finds any reward and calls it in the pool.

May import `pool`. The public names come from `text` and `miles`, so those import nothing heavy.
"""
