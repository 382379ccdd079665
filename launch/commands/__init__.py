"""The commands of `lockstep`, one to a file. They may import the rest of `launch`, and `rl`."""
