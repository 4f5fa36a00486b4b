"""Loads GGUF (llama.cpp) files, and multiplies by their quantised weights, which stay quantised on the device."""

from jaxattn.gguf._files import load, metadata
from jaxattn.gguf._matmul import matmul
from jaxattn.gguf._matrix import QuantizedMatrix, dequantize

__all__ = ["QuantizedMatrix", "dequantize", "load", "matmul", "metadata"]
