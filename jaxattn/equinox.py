"""A replacement for Equinox's attention module, which has no hook for another kernel."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxattn._ops.attention import dot_product_attention

try:
    import equinox as eqx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxattn.equinox needs Equinox: pip install 'jaxattn[equinox]'", name=error.name
    ) from error

__all__ = ["MultiheadAttention"]

_Heads = tuple[jax.Array, jax.Array, jax.Array]


class MultiheadAttention(eqx.nn.MultiheadAttention):
    """`equinox.nn.MultiheadAttention`, with the same arguments and the same weights, on jaxattn's kernels.

    Like it, this takes one sequence; under `jax.vmap` the whole batch is still one kernel call. Unlike it, this gives
    zeros for a query that sees no key.

    Example:
      >>> layer = MultiheadAttention(num_heads=2, query_size=128, key=jax.random.key(0))
      >>> x = jnp.ones((16, 128))
      >>> layer(x, x, x, is_causal=True).shape
      (16, 128)
    """

    @jax.named_scope("jaxattn.equinox.MultiheadAttention")
    def __call__(  # type: ignore[override]
        self,
        query: jax.Array,
        key_: jax.Array,
        value: jax.Array,
        mask: ArrayLike | None = None,
        *,
        key: jax.Array | None = None,
        inference: bool | None = None,
        deterministic: bool | None = None,
        process_heads: Callable[[jax.Array, jax.Array, jax.Array], _Heads] | None = None,
        **options: Any,
    ) -> jax.Array:
        """Attends from `query [T, query_size]` to `key_ [S, key_size]` and `value [S, value_size]`.

        Args:
          mask: `[T, S]` or `[H, T, S]`; nonzero keeps.
          key: A PRNG key for dropout.
          inference: Turns dropout off. By default as the module was made.
          deterministic: Equinox's deprecated name for `inference`.
          process_heads: Changes the projected `[T or S, H, D]` arrays, as rotary embeddings do.
          **options: For `dot_product_attention`, such as `is_causal=True`, which is faster than a causal mask.

        Returns:
          `[T, output_size]`.
        """
        if deterministic is not None:
            warnings.warn("MultiheadAttention: deterministic= is deprecated; use inference=.", stacklevel=2)
            inference = deterministic
        if taken := [name for name in options if name in ("dropout_rate", "dropout_rng", "return_residual")]:
            raise TypeError(f"MultiheadAttention: the module itself sets {' and '.join(taken)}.")
        heads = (
            self._heads("query", self.query_proj, query),
            self._heads("key_", self.key_proj, key_),
            self._heads("value", self.value_proj, value),
        )
        if process_heads is not None:
            shapes, heads = [x.shape for x in heads], process_heads(*heads)
            if (changed := [x.shape for x in heads]) != shapes:
                raise ValueError(
                    f"MultiheadAttention: process_heads must keep the shapes {shapes}, but gave {changed}."
                )
        if not (self.dropout.inference if inference is None else inference):
            if key is None and self.dropout.p != 0:
                raise RuntimeError("MultiheadAttention: dropout needs a key, or inference=True.")
            options |= {"dropout_rate": self.dropout.p, "dropout_rng": key}
        q, k, v = (x.astype(jnp.result_type(*heads)) for x in heads)
        out = dot_product_attention(q, k, v, mask=None if mask is None else jnp.asarray(mask, bool), **options)
        return jax.vmap(self.output_proj)(jax.lax.collapse(out, 1))

    def _heads(self, name: str, projection: eqx.nn.Linear, x: jax.Array) -> jax.Array:
        if jnp.ndim(x) != 2:
            raise ValueError(
                f"MultiheadAttention: {name} must have shape [length, features], but has {jnp.shape(x)}. "
                "Use jax.vmap for a batch."
            )
        projected = jax.vmap(projection)(x)
        return projected.reshape(len(x), self.num_heads, projected.shape[-1] // self.num_heads)
