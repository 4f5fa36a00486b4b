"""The gradients of the arrays that a `score_mod` captures."""
