"""FlashAttention with mma.sync, for every GPU from Ampere on."""
