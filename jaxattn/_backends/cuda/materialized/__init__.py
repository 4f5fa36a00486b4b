"""Plans `attention_with_weights`, whose kernels write out the whole matrix of probabilities."""
