"""Flash attention with mma.sync, for head dims whose rows do not fit in shared memory."""
