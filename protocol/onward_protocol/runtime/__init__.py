"""What the processes have in common: how they start and end, and where their logs go."""
