"""Fast attention for JAX: CUDA and Metal kernels behind `jax.ffi`, with a `jax.numpy` fallback."""

import importlib
import pkgutil
import typing

# Run from a checkout, these sources shadow an installed copy, which is where the compiled handler is.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxattn import gguf
from jaxattn._ops.attention import dot_product_attention
from jaxattn._ops.decode import decode_attention
from jaxattn._ops.merge import merge_attention
from jaxattn._ops.mla import mla_attention, sparse_mla_attention
from jaxattn._ops.mla_decode import mla_decode, mla_decode_partials
from jaxattn._ops.ragged import ragged_paged_attention
from jaxattn._ops.ring.attention import ring_attention
from jaxattn._ops.ring.zigzag import unzigzag, zigzag
from jaxattn._ops.update_cache import ragged_update_cache, update_cache
from jaxattn._ops.weights import attention_with_weights
from jaxattn._problems import Implementation
from jaxattn._transforms.explain import Choice, Explanation, explain
from jaxattn._transforms.export import export_checks

__version__ = "0.1.0"

__all__ = [
    "Choice",
    "Explanation",
    "Implementation",
    "attention_with_weights",
    "decode_attention",
    "dot_product_attention",
    "explain",
    "export_checks",
    "gguf",
    "merge_attention",
    "mla_attention",
    "mla_decode",
    "mla_decode_partials",
    "ragged_paged_attention",
    "ragged_update_cache",
    "ring_attention",
    "sparse_mla_attention",
    "unzigzag",
    "update_cache",
    "zigzag",
]

if typing.TYPE_CHECKING:
    from jaxattn import equinox as equinox
    from jaxattn import flax as flax
else:

    def __getattr__(name: str) -> typing.Any:
        """Imports an adapter on first use, because its framework is optional."""
        if name in ("equinox", "flax"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
