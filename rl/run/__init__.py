"""What a run leaves behind: its folder, its checkpoints, its metrics and its wandb record."""
