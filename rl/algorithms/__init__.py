"""Advantages, losses and learning-rate schedules, and the table that makes GRPO and its variants of them."""
