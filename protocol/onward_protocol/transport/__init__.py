"""How messages travel: shared memory, ZeroMQ, and the two ends of a worker's channel."""
