"""From prompts to scored groups: episodes, the prefetching of steps, and evaluation. All sample through a `Policy`."""
