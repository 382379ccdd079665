"""Partial rollouts: a step trains on the oldest groups that are whole, and the others go on under the next adapter.

Every choice follows from counts of tokens, groups and steps. None depends on the clock or on the engines' settings.
"""
