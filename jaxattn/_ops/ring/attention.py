"""`ring_attention`: checks its arguments, and builds the ring's schedule and the problem of one block."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, Literal, Unpack, overload

import jax
from jax import lax
from jax.typing import ArrayLike

from jaxattn._ops import arguments, indices
from jaxattn._ops.arguments import BadType, BadValue, describe
from jaxattn._ops.attention import build_problem
from jaxattn._ops.operands import Operands
from jaxattn._ops.options import MaskMod, RingOptions, ScoreMod, SegmentIds, WindowSize
from jaxattn._ops.ring import derivatives
from jaxattn._ops.ring.blocks import Ring
from jaxattn._ops.ring.schedule import Schedule
from jaxattn._problems import MAX_OFFSET, Attention, Implementation
from jaxattn._transforms import debugging

_CHUNKS = {"contiguous": 1, "zigzag": 2}
_NOT_OFFERED = {
    "bias": None,
    "mask": None,
    "block_mask": None,
    "block_size": 1,
    "q_offset": 0,
    "return_max_logit": False,
}
"""The options of `dot_product_attention` that the ring lacks, with values that turn them off."""


# fmt: off
@overload
def ring_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike,
    *, return_residual: Literal[False] = False, **options: Unpack[RingOptions],
) -> jax.Array: ...
@overload
def ring_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike,
    *, return_residual: Literal[True], **options: Unpack[RingOptions],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def ring_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike,
    *, return_residual: bool, **options: Unpack[RingOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
# fmt: on
@debugging.checked_op("ring_attention", "out", "lse")
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    layout: Literal["contiguous", "zigzag"] = "contiguous",
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: WindowSize | None = None,
    segment_ids: SegmentIds | None = None,
    soft_cap: float | jax.Array | None = None,
    sinks: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    dropout_broadcast: bool = False,
    deterministic_grad: bool = True,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
    return_residual: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Ring attention, for context (sequence) parallelism: attention over a sequence that is sharded across devices.

    Call it inside `shard_map` or `pmap`. The results are this device's shard of `dot_product_attention` over the whole
    sequence, and are differentiable. Keys and values pass round the ring while each device works on those that it
    holds, so memory follows the shard's length in both passes. Blocks in which no query sees a key are skipped.

    Shapes use a shard's `T` queries and `S` keys, `H` query heads, `G` KV heads and the head dims `D` and `Dv`; `...`
    is any number of batch axes, or none. `p` and `j` are the positions of a query and a key in the whole sequence, in
    its natural order whatever the layout. Lengths, sinks, the dropout key and the arrays that a modifier captures are
    those of the whole sequence too: give every device of the ring the same.

    Args:
      query: `[..., T, H, D]`: this device's shard, in float16, bfloat16, float32 or float64.
      key: `[..., S, G, D]`: this device's shard, in the query's dtype. `H` must be a multiple of `G`, as in GQA.
      value: `[..., S, G, Dv]`: this device's shard, in the query's dtype.
      axis_name: The name of the mapped axis over which the sequence is sharded. A tuple names several axes of one mesh,
        in the same order as in the sequence's `PartitionSpec`.
      layout: `"contiguous"` if device `i` holds part `i` of the sequence, or `"zigzag"` if `zigzag` reordered the
        sequence before it was sharded. That gives all devices equal work under `is_causal`, and needs an even `T` and
        `S`. The results have the same layout.
      scale: The softmax scale, which multiplies `q·k`: a finite number or a traced scalar. By default `D ** -0.5`.
      is_causal: Whether to keep only the keys `j <= p`.
      query_seq_lengths: `[...]` integers. A query with `p` at or past its sequence's length is padding, and sees no
        key.
      key_value_seq_lengths: `[...]` integers. A key with `j` at or past its sequence's length is padding, and is
        masked. Padding may hold anything, NaN too.
      local_window_size: A static sliding window. `(left, right)` keeps the keys `p - left <= j <= p + right`. An int
        sets both sides, and None leaves a side unbounded.
      segment_ids: Document ids for packed sequences, sharded and ordered like the sequence: `[..., T]`, or a pair
        `([..., T], [..., S])`. A query sees only the keys with its own id.
      soft_cap: Logit soft-capping: a positive number `c` replaces each score by `c * tanh(score / c)`. It may be a
        traced scalar, which is no cap if 0.
      sinks: Attention sinks, `[H]`: one logit for each head, which joins the softmax's denominator and has no value.
      score_mod: A function `(score, batch, head, p, j) -> score` of scalars, as in `dot_product_attention`. It may
        close over arrays, which get gradients. `batch` and `head` count within the shard.
      mask_mod: A function `(batch, head, p, j) -> bool` of scalars; True keeps a key. It may close over arrays.
      dropout_rate: The static probability of dropping an attention weight, at least 0 and below 1.
      dropout_rng: One PRNG key, which is needed unless `dropout_rate` is 0. The ring drops the weights that one call on
        the whole sequence drops with this key. Where other axes shard the batch or the heads, fold their `axis_index`
        into it.
      dropout_broadcast: Whether all sequences and heads share one dropout mask, as in Flax.
      deterministic_grad: Whether gradients must repeat bit for bit, as outputs always do. False allows an unordered sum
        where that is faster.
      precision: The precision of float32 matmuls, as in `jnp.matmul`; other dtypes ignore it. None follows
        `jax.default_matmul_precision`. On a GPU, `"highest"` is true float32 and anything lower is TF32.
      implementation: None picks the fastest implementation that supports the call. A name runs that one or raises:
        `"cuda"` (the best kernel for the GPU), `"cuda_sm80"` (the portable kernels, for Ampere and later), `"metal"` or
        `"metal_scalar"` (Apple silicon), or `"xla"` (`jax.numpy`, on any platform).
      return_residual: Whether to also return `lse`, the log-sum-exp: the natural logarithm of the softmax's
        denominator.

    Returns:
      The output `[..., T, H, Dv]` in the query's dtype, or with `return_residual` the pair `(out, lse)`. `lse` is
        `[..., T, H]` in float32 (float64 for float64).

    Raises:
      ValueError: If a shape or a static value is invalid, if `axis_name` is not a mapped axis, or if the named
        implementation cannot run the call.
      TypeError: If an argument has the wrong type or dtype, or is traced where it must be static.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> import jaxattn
      >>> def attend(x):
      ...     return jaxattn.ring_attention(x, x, x, axis_name="ring", is_causal=True)
      >>> shards = jnp.ones((1, 128, 4, 64))  # [devices, T, H, D]
      >>> jax.pmap(attend, "ring")(shards).shape
      (1, 128, 4, 64)
    """
    options = locals() | _NOT_OFFERED
    with arguments.errors_from("ring_attention"):
        sides = indices.window(local_window_size, arguments.flag("is_causal", is_causal))
        shard = _Shard(query, key, value, _axes(axis_name), layout, sides)
        problem, schedule = build_problem(Attention, shard, options, is_merged=True), shard.schedule
        return_residual = arguments.flag("return_residual", return_residual)
    if problem.q_offset is not None and query_seq_lengths is None and key_value_seq_lengths is None:
        # The order of the tokens makes no difference, so a shard is one chunk.
        schedule = dataclasses.replace(schedule, chunks=1, q_chunk=shard.q_len, kv_chunk=shard.kv_len)
    results = derivatives.apply(Ring(problem, schedule), shard.arrays)
    return (results["out"], results["lse"].mT) if return_residual else results["out"]


class _Shard(Operands):
    """One device's operands. Their lengths and positions are those of the whole sequence."""

    def __init__(
        self, query: Any, key: Any, value: Any, axes: dict[Hashable, int], layout: Any, sides: indices.Window
    ) -> None:
        super().__init__(query, key, value)
        self.schedule = _schedule(self, axes, layout, sides)

    def add_lengths(self, query_seq_lengths: Any, key_value_seq_lengths: Any) -> None:
        super().add_lengths(query_seq_lengths, key_value_seq_lengths)
        self.arrays |= {name: indices.lengths(x, MAX_OFFSET) for name, x in self._given_lengths.items()}

    def add_positions(self, q_offset: Any, sides: Any, *, are_read: bool = False) -> tuple[int | None, indices.Window]:
        """Leaves the offset, where it matters, to be an operand of each block."""
        window = self.schedule.window
        return None if are_read or window != (None, None) else 0, window


def _axes(axis_name: Any) -> dict[Hashable, int]:
    """Returns the ring's axes, in order, with their sizes."""
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if not all(isinstance(name, Hashable) and not isinstance(name, tuple) for name in names):
        raise BadType(f"axis_name must be the name of an axis or a tuple of names, but is {describe(axis_name)}.")
    try:
        sizes = {name: lax.axis_size(name) for name in names}
    except NameError:
        raise BadValue(f"axis_name must be an axis of an enclosing shard_map or pmap, but is {axis_name!r}.") from None
    if not names or len(sizes) < len(names):
        raise BadValue(f"axis_name must name at least one axis, and none twice, but is {axis_name!r}.")
    if len(names) > 1 and not set(names) <= set(jax.sharding.get_abstract_mesh().manual_axes):
        raise BadValue(f"the axes in axis_name must belong to the mesh of one shard_map, but are {axis_name!r}.")
    return sizes


def _schedule(operands: Operands, axes: dict[Hashable, int], layout: Any, sides: indices.Window) -> Schedule:
    if not isinstance(layout, str) or layout not in _CHUNKS:
        raise BadValue(f"layout must be 'contiguous' or 'zigzag', but is {describe(layout)}.")
    shards, q_len, kv_len, chunks = math.prod(axes.values()), operands.q_len, operands.kv_len, _CHUNKS[layout]
    if not (isinstance(q_len, int) and isinstance(kv_len, int)):
        raise BadValue(f"the schedule needs a shard's T and S as numbers, but they are symbolic: {q_len} and {kv_len}.")
    if q_len % chunks or kv_len % chunks:
        raise BadValue(f"with layout='zigzag', a shard's T and S must be even, but they are {q_len} and {kv_len}.")
    if (length := shards * max(q_len, kv_len)) > MAX_OFFSET:
        raise BadValue(f"the whole sequence may have {MAX_OFFSET} tokens, but has {length}.")
    left, right = (None if side is None or side >= length else side for side in sides)
    return Schedule(tuple(axes), shards, chunks, q_len // chunks, kv_len // chunks, (left, right))
