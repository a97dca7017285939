"""What a worker can answer with. Each task has a runner of its own."""
