"""Runs Flax's attention modules, both linen and NNX, on jaxattn's kernels."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxattn._ops import arguments
from jaxattn._ops.attention import dot_product_attention
from jaxattn._ops.options import FlaxOptions
from jaxattn._ops.weights import attention_with_weights

__all__ = ["attention_fn"]

_FROM_THE_MODULE = (
    *("query", "key", "value", "dropout_rate", "dropout_rng", "dropout_broadcast"),
    *("return_residual", "return_max_logit"),
)
_OPTIONS = tuple(name for name in inspect.signature(dot_product_attention).parameters if name not in _FROM_THE_MODULE)
_WITH_WEIGHTS = (*inspect.signature(attention_with_weights).parameters, "deterministic_grad")


def attention_fn(**options: Unpack[FlaxOptions]) -> Callable[..., jax.Array]:
    """FlashAttention for Flax: an `attention_fn` for `linen.MultiHeadDotProductAttention` and `nnx.MultiHeadAttention`.

    The function follows the module's mask, dropout, dtype and precision, and sows the attention weights if asked. The
      module's parameters are unchanged, so checkpoints load either way. Unlike Flax's own function, it gives zeros for
      a query that sees no key, its dropout draws other random bits, and its softmax is always in float32 or wider.

    `is_causal=True` is faster than a causal mask, and is right for a module with `decode=True` as well: a single query
      is taken to be the newest token, at the last key that the module's mask keeps.

    Args:
      **options: Arguments of `jaxattn.dot_product_attention`, by name and with the same meaning: `bias`, `mask`,
        `scale`, `is_causal`, `query_seq_lengths`, `key_value_seq_lengths`, `local_window_size`, `q_offset`,
        `segment_ids`, `block_mask`, `block_size`, `soft_cap`, `sinks`, `score_mod`, `mask_mod`, `deterministic_grad`,
        `precision` and `implementation`. Set dropout on the module.

    Returns:
      The function to pass as `attention_fn=`. It raises `ValueError` if the module asks for something that it cannot
        do, such as a custom einsum, or `sow_weights` with an option that `attention_with_weights` lacks.

    Raises:
      TypeError: If an option is unknown.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> from flax import linen
      >>> from jaxattn.flax import attention_fn
      >>> layer = linen.MultiHeadDotProductAttention(num_heads=2, attention_fn=attention_fn(is_causal=True))
      >>> layer.init_with_output(jax.random.key(0), jnp.ones((1, 16, 128)))[0].shape
      (1, 16, 128)
    """
    if unknown := [name for name in options if name not in _OPTIONS]:
        hint = " Set dropout on the module." if any("dropout" in name for name in unknown) else ""
        raise TypeError(f"attention_fn: options may be {', '.join(_OPTIONS)}, but not {', '.join(unknown)}.{hint}")
    return _AttentionFn(options)


@dataclasses.dataclass(frozen=True, eq=False)
class _AttentionFn:
    """The function that `attention_fn` returns.

    Modules are static arguments of `jit`, so two of these with equal options compare equal, and compile once.
    """

    options: Mapping[str, Any]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _AttentionFn) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(dict(self.options))
        return structure, *((type(x), x) if isinstance(x, int | float | str) else id(x) for x in leaves)

    # linen passes only the arguments that this signature names, so it must name even those that it refuses.
    def __call__(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        bias: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: ArrayLike | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        precision: jax.lax.PrecisionLike = None,
        module: Any = None,
        *,
        is_causal: bool = False,
        force_fp32_for_softmax: bool = False,
        einsum_dot_general: Any = None,
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
        input_positions: Any = None,
    ) -> jax.Array:
        refused = {
            "einsum_dot_general": einsum_dot_general,
            "qk_attn_weights_einsum": qk_attn_weights_einsum,
            "attn_weights_value_einsum": attn_weights_value_einsum,
            "input_positions": input_positions,
        }
        if given := [name for name, x in refused.items() if x is not None]:
            raise ValueError(
                f"attention_fn: {' and '.join(given)} must be None, because the kernels have no such hook."
            )
        common = jnp.result_type(query, key, value, float) if dtype is None else dtype
        query, key, value = (jnp.asarray(x, common) for x in (query, key, value))
        options = {name: x for name, x in self.options.items() if x is not None}
        if is_causal:
            options["is_causal"] = True
        if precision is not None:
            options.setdefault("precision", precision)
        if bias is not None:
            options["bias"] = _joined(jnp.add, bias, options, "bias", refused=jnp.bool_)
        if mask is not None:
            keep = jnp.asarray(mask, bool)  # Flax's masks are floats.
            if query.ndim >= 3 and query.shape[-3] == 1:
                options = _as_newest_token(options, keep)
            options["mask"] = _joined(jnp.logical_and, keep, options, "mask", refused=jnp.floating)
        # With force_fp32_for_softmax Flax's attention weights are float32, so its output is at least float32 too.
        out_dtype = jnp.float32 if force_fp32_for_softmax and query.dtype.itemsize < 4 else query.dtype
        if module is not None:
            out, weights = _with_weights([x.astype(out_dtype) for x in (query, key, value)], options)
            _sow(module, weights.astype(jnp.float32) if force_fp32_for_softmax else weights)
            if deterministic or not dropout_rate:
                return out
        if not deterministic:
            options |= {
                "dropout_rate": dropout_rate,
                "dropout_rng": dropout_rng,
                "dropout_broadcast": broadcast_dropout,
            }
        return dot_product_attention(query, key, value, **options).astype(out_dtype)


def _joined(join: Callable[..., jax.Array], given: Any, options: dict[str, Any], name: str, refused: Any) -> Any:
    """Returns the module's mask or bias, joined with the option of that name.

    An option of the `refused` dtype is passed on alone, for the op to raise its error. Joining would hide the mistake,
    and turn a mask of 0 and minus infinity inside out.
    """
    if name not in options:
        return given
    with arguments.errors_from("attention_fn"):
        own = arguments.array(name, options[name])
    return own if jnp.issubdtype(own.dtype, refused) else join(given, own)


def _as_newest_token(options: dict[str, Any], keep: jax.Array) -> dict[str, Any]:
    """Sets the position of a single query.

    A decoding module does not say where its query is, but its mask ends there.
    """
    q_offset = options.get("q_offset", "end")
    # A cache has its full length from the first step, so "end" alone would place the query after unwritten keys.
    if not (isinstance(q_offset, str) and q_offset == "end"):
        return options
    if keep.shape[-1:] in ((), (1,)):  # This mask is the same for all keys, so no decoding module made it.
        return options | {"q_offset": "end"}
    if not any(name in options for name in ("local_window_size", "score_mod", "mask_mod")):
        return options | {"is_causal": False}
    return options | {"q_offset": _last_kept(keep)}


@jax.jit
def _last_kept(keep: jax.Array) -> jax.Array:
    keep = jnp.array(keep, ndmin=3).any((-3, -2))
    positions = jnp.broadcast_to(jnp.arange(keep.shape[-1]), keep.shape)
    return jnp.where(keep, positions, 0).max(-1)


def _with_weights(arrays: list[jax.Array], options: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
    """Returns the output and the attention weights, which as in Flax are those before dropout."""
    if others := [name for name in options if name not in _WITH_WEIGHTS]:
        raise ValueError(f"attention_fn: sow_weights cannot be combined with {', '.join(others)}.")
    return attention_with_weights(*arrays, **{name: x for name, x in options.items() if name != "deterministic_grad"})


def _sow(module: Any, weights: jax.Array) -> None:
    # Whoever made an NNX module has imported NNX. Importing it here would fail linen's users where NNX is broken.
    nnx = sys.modules.get("flax.nnx")
    collection = nnx.Intermediate if nnx and isinstance(module, nnx.Module) else "intermediates"
    module.sow(collection, "attention_weights", weights)
