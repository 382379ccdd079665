"""Turns images into the embeddings that both engines read: the frozen vision tower, and the cache of its outputs."""
