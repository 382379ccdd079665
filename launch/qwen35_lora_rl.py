#!/usr/bin/env python3
"""`lockstep train` as a Ray job: ray job submit launch/qwen35_lora_rl.py"""

import importlib.util
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parent.parent
    # A job gets the head's PATH, which lacks the checkout's environment if the head was started as .venv/bin/ray.
    environment = root / ".venv"
    if not importlib.util.find_spec("sglang") and environment.exists() and Path(sys.prefix) != environment:
        os.execv(environment / "bin/python", [str(environment / "bin/python"), *sys.argv])
    sys.path[0] = str(root / ".editable")  # this checkout's `lockstep`, also in an uploaded working directory
    from lockstep.launch.cli import main

    sys.argv.insert(1, "train")
    sys.exit(main())
