"""FlashAttention with mma.sync, for large heads, where tiles of whole rows do not fit in shared memory."""
