"""Attention and its gradients in float64 NumPy, sharing no code with any implementation."""

import numpy as np


def attention(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    d_out: np.ndarray,
    d_weights: np.ndarray | None = None,
    *,
    is_causal: bool,
) -> dict[str, np.ndarray]:
    """Returns `out`, `weights`, `d_query`, `d_key` and `d_value`. Arrays are `[B, length, heads, head_dim]`."""
    batch, q_len, heads, head_dim = query.shape
    _, kv_len, kv_heads, _ = key.shape
    q, k, v, d_o = (x.astype(np.float64).swapaxes(1, 2) for x in (query, key, value, d_out))
    k, v = (np.repeat(x, heads // kv_heads, axis=1) for x in (k, v))
    scale = head_dim**-0.5

    scores = scale * q @ k.swapaxes(2, 3)
    if is_causal:
        scores = np.where(np.tri(q_len, kv_len, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)

    d_w = d_o @ v.swapaxes(2, 3) + (0 if d_weights is None else d_weights.astype(np.float64))
    d_scores = scale * weights * (d_w - (weights * d_w).sum(-1, keepdims=True))

    def per_kv_head(x: np.ndarray) -> np.ndarray:
        return x.reshape(batch, kv_heads, heads // kv_heads, kv_len, -1).sum(2).swapaxes(1, 2)

    return {
        "out": (weights @ v).swapaxes(1, 2),
        "weights": weights,
        "d_query": (d_scores @ k).swapaxes(1, 2),
        "d_key": per_kv_head(d_scores.swapaxes(2, 3) @ q),
        "d_value": per_kv_head(weights.swapaxes(2, 3) @ d_o),
    }
