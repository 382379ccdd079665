"""The memory plan of a run, made from both engines' rules of sizing. It starts nothing and reads no weights."""
