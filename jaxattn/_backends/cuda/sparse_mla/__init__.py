"""Plans `sparse_mla_attention`."""
