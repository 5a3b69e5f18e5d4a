"""What a run tells: on the terminal, in its folder and to wandb."""
