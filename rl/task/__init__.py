"""The user's task: its prompts, reward and environment, opened and checked before any worker starts."""
