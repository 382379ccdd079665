"""Writes a run's adapter for PEFT, for stock SGLang, or merged into its base."""
