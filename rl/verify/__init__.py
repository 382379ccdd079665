"""Judges whether a checkpoint is read as the model that it is: by its perplexity, and against transformers.

`perplexity` imports no more than `rl.chat.format` does, because every run uses it. The other modules load torch.
They may import `rl.encoding`, `rl.formats` and the layers below them.
"""
