"""Texts in, vectors out: embeddings and reranking, with no HTTP."""
