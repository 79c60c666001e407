"""A plain reference for sparse attention."""

import numpy as np


def sparse_attention(queries, keys, values, index_queries, index_keys, head_dim, ratio, top_k):
    """The key of a group of tokens is that of its last."""
    kv_heads = keys.shape[1] // head_dim
    for position, query in enumerate(queries.astype(np.float64)):
        group_keys = index_keys[ratio - 1 : position + 1 : ratio]
        scores = (index_queries[position].reshape(-1, index_keys.shape[1]) @ group_keys.T).clip(min=0).sum(axis=0)
        groups = np.argsort(-scores, kind="stable")[:top_k]
        seen = np.r_[(groups[:, None] * ratio + np.arange(ratio)).reshape(-1), len(scores) * ratio : position + 1]
        seen_keys, seen_values = (both[seen].reshape(-1, kv_heads, head_dim) for both in (keys, values))
        weights = np.exp(np.einsum("hgd,thd->hgt", query.reshape(kv_heads, -1, head_dim), seen_keys) / head_dim**0.5)
        yield np.einsum("hgt,thd->hgd", weights / weights.sum(-1, keepdims=True), seen_values).reshape(-1)


def sparse_inputs(rng, length, kv_heads, group, head_dim, index_dim):
    """The indexer's inputs are small integers, so its scores are exact, and often tie."""
    attention = (
        rng.standard_normal((length, heads * head_dim), np.float32) for heads in (kv_heads * group, kv_heads, kv_heads)
    )
    return [*attention, *(rng.integers(-2, 3, (length, heads * index_dim)).astype(np.float32) for heads in (2, 1))]
