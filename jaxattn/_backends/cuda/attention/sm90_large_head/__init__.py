"""Flash attention on Hopper, for head dims above 256."""
