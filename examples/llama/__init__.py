"""The Llama family of models, with Qwen3, and their files, for generate.py."""
