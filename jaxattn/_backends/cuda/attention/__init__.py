"""Plans `dot_product_attention` and `mla_attention` on the flash-attention kernels."""
