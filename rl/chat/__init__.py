"""Conversations to tokens and back: the tokenizer, the chat template and tool calls. Imports no torch."""
