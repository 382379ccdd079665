"""Conversations to tokens and back: the tokenizer, the chat template and tool calls.

It may import `rl.model` and the layers below that, but no torch.
"""
