"""What a run measures and shows: memory, wandb, progress and the plot."""
