"""Attention over many short sequences with mma.sync, where a CTA holds a whole sequence at a time."""
