"""What the tasks' runners share: the step, its buffers, and graphs."""
