"""Flash attention on Hopper, for head dims up to 256."""
