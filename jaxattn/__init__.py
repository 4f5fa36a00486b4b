"""Fast attention for JAX: CUDA kernels behind `jax.ffi`, with a `jax.numpy` fallback."""

import pkgutil

# Run from a checkout, these sources shadow an installed copy, which is where the compiled handler is.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxattn._ops.attention import dot_product_attention
from jaxattn._ops.decode import decode_attention
from jaxattn._ops.merge import merge_attention
from jaxattn._ops.mla import mla_attention, sparse_mla_attention
from jaxattn._ops.mla_decode import mla_decode, mla_decode_partials
from jaxattn._ops.update_cache import update_cache
from jaxattn._ops.weights import attention_with_weights
from jaxattn._transforms.explain import Choice, Explanation, explain

__version__ = "0.1.0"

__all__ = [
    "Choice",
    "Explanation",
    "attention_with_weights",
    "decode_attention",
    "dot_product_attention",
    "explain",
    "merge_attention",
    "mla_attention",
    "mla_decode",
    "mla_decode_partials",
    "sparse_mla_attention",
    "update_cache",
]
