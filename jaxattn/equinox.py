"""A drop-in replacement for Equinox's attention module, which has no hook for another kernel."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxattn._ops.attention import dot_product_attention
from jaxattn._ops.options import DropoutOptions, EquinoxOptions

try:
    import equinox as eqx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxattn.equinox needs Equinox: pip install 'jaxattn[equinox]'", name=error.name
    ) from error

__all__ = ["MultiheadAttention"]

_Heads = tuple[jax.Array, jax.Array, jax.Array]

_SET_BY_THE_MODULE = ("dropout_rate", "dropout_rng", "return_residual", "return_max_logit")


class MultiheadAttention(eqx.nn.MultiheadAttention):
    """A drop-in `equinox.nn.MultiheadAttention` that runs on FlashAttention kernels.

    It is a subclass with the same constructor arguments and the same weights, so checkpoints load either way. Like the
    original it takes one sequence; under `jax.vmap` the whole batch is still one kernel call. Unlike the original it
    gives zeros for a query that sees no key, and its dropout draws other random bits. `dropout_p` must be static, as it
    is under `equinox.filter_jit`.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> from jaxattn.equinox import MultiheadAttention
      >>> layer = MultiheadAttention(num_heads=2, query_size=128, key=jax.random.key(0))
      >>> x = jnp.ones((16, 128))
      >>> layer(x, x, x, is_causal=True).shape
      (16, 128)
    """

    # The constructor is inherited. Modules are dataclasses, so a type checker would otherwise derive one from fields.
    if TYPE_CHECKING:

        def __init__(
            self,
            num_heads: int,
            query_size: int,
            key_size: int | None = None,
            value_size: int | None = None,
            output_size: int | None = None,
            qk_size: int | None = None,
            vo_size: int | None = None,
            use_query_bias: bool = False,
            use_key_bias: bool = False,
            use_value_bias: bool = False,
            use_output_bias: bool = False,
            dropout_p: float = 0.0,
            inference: bool = False,
            dtype: DTypeLike | None = None,
            *,
            key: jax.Array,
        ) -> None:
            """Makes the module, as `equinox.nn.MultiheadAttention` does.

            Args:
              num_heads: The number of heads.
              query_size: The features of a query input.
              key_size: The features of a key input. By default `query_size`.
              value_size: The features of a value input. By default `query_size`.
              output_size: The features of the output. By default `query_size`.
              qk_size: The head dim of queries and keys. By default `query_size // num_heads`.
              vo_size: The head dim of values. By default `query_size // num_heads`.
              use_query_bias: Whether the query projection has a bias.
              use_key_bias: Whether the key projection has a bias.
              use_value_bias: Whether the value projection has a bias.
              use_output_bias: Whether the output projection has a bias.
              dropout_p: The probability of dropping an attention weight.
              inference: Whether dropout is off unless a call turns it on.
              dtype: The dtype of the parameters. By default float32, or float64 under x64.
              key: A PRNG key to initialise the parameters.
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
        **options: Unpack[EquinoxOptions],
    ) -> jax.Array:
        """Runs multi-head attention on one sequence of `T` queries and `S` keys, with `H` heads.

        Args:
          query: `[T, query_size]`.
          key_: `[S, key_size]`.
          value: `[S, value_size]`.
          mask: `[T, S]` or `[H, T, S]`. Nonzero keeps a key.
          key: A PRNG key for dropout.
          inference: Whether to turn dropout off. By default it is as the module was made.
          deterministic: Equinox's deprecated name for `inference`.
          process_heads: A function of the projected query, key and value, each `[T or S, H, head_dim]`, that returns
            three arrays of the same shapes. Use it for rotary embeddings.
          **options: Further arguments of `jaxattn.dot_product_attention`, such as `is_causal=True`, which is faster
            than a causal mask, `local_window_size`, `segment_ids` or `implementation`. The module itself sets
            `dropout_rate`, `dropout_rng` and `return_residual`.

        Returns:
          The output, `[T, output_size]`.

        Raises:
          ValueError: If an input is not `[length, features]`, `process_heads` changes a shape, or an option is invalid.
          TypeError: If an option is unknown, or is one that the module sets.
          RuntimeError: If dropout is on and there is no `key`.
        """
        if deterministic is not None:
            warnings.warn("MultiheadAttention: deterministic= is deprecated; use inference=.", stacklevel=2)
            inference = deterministic
        if taken := [name for name in options if name in _SET_BY_THE_MODULE]:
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
        dropout: DropoutOptions = {}
        if not (self.dropout.inference if inference is None else inference):
            if key is None and self.dropout.p != 0:
                raise RuntimeError("MultiheadAttention: dropout needs a key, or inference=True.")
            dropout = {"dropout_rate": self.dropout.p, "dropout_rng": key}
        q, k, v = (x.astype(jnp.result_type(*heads)) for x in heads)
        keep = None if mask is None else jnp.asarray(mask, bool)
        out = dot_product_attention(q, k, v, mask=keep, **options, **dropout)
        return jax.vmap(self.output_proj)(jax.lax.collapse(out, 1))

    def _heads(self, name: str, projection: eqx.nn.Linear, x: jax.Array) -> jax.Array:
        if jnp.ndim(x) != 2:
            raise ValueError(
                f"MultiheadAttention: {name} must have shape [length, features], but has {jnp.shape(x)}. "
                "Use jax.vmap for a batch."
            )
        projected = jax.vmap(projection)(x)
        return projected.reshape(len(x), self.num_heads, projected.shape[-1] // self.num_heads)
