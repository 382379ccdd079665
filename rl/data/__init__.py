"""Prompt files: finding them, reading them into rows, and drawing prompts from the rows.

It may import `rl.chat` and the layers below that, but no torch. `spec` loads no library, so parsing flags stays quick.
"""
