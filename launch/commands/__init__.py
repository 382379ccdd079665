"""The commands of `lockstep`, one to a file."""
