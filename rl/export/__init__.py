"""Adapter folders, the record of their base, and `lockstep export`: for PEFT, for stock SGLang, or merged.

It may import `rl.model`, and of `rl.run` the files that read a stored run. `rl.run.folder` imports it.
"""
