"""GGUF files: which one is meant, what its header holds, and the usual files made from that."""
