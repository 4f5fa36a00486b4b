"""The Llama architecture and its files, for generate.py."""
