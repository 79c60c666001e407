"""Serves embeddings, reranking and scores."""
