"""What a run leaves behind: its folder, its metrics, its report and its wandb record."""
