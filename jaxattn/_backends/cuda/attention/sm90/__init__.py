"""FlashAttention on Hopper, for head dims up to 256."""
