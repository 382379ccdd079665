"""Images as the engines see them: their tokens, their rotary positions, and the frozen tower that encodes them.

Reward workers import `records`, so that needs no torch.
"""
