"""Runs the trainer and the sampler on Ray: connecting, placing, calling and replacing their actors."""
