"""From prompts to scored groups: episodes, prefetching, partial rollouts and evaluation. All go through a `Policy`."""
