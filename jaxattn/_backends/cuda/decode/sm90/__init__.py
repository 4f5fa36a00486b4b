"""Split-KV decoding on Hopper."""
