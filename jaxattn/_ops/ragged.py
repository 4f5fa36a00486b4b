"""`ragged_paged_attention`: checks its arguments and builds its `RaggedDecode` problem."""

from typing import Literal, Unpack, overload

import jax
from jax.typing import ArrayLike

from jaxattn._ops import arguments, caches, decode, indices
from jaxattn._ops.options import RaggedOptions, ScoreMod, WindowSize
from jaxattn._problems import Implementation
from jaxattn._problems.decode import RaggedDecode
from jaxattn._transforms import autodiff, debugging


# fmt: off
@overload
def ragged_paged_attention(
    query: ArrayLike, key_cache: ArrayLike, value_cache: ArrayLike | None, lengths: ArrayLike, page_table: ArrayLike,
    cu_q_lens: ArrayLike, *, return_residual: Literal[False] = False, **options: Unpack[RaggedOptions],
) -> jax.Array: ...
@overload
def ragged_paged_attention(
    query: ArrayLike, key_cache: ArrayLike, value_cache: ArrayLike | None, lengths: ArrayLike, page_table: ArrayLike,
    cu_q_lens: ArrayLike, *, return_residual: Literal[True], **options: Unpack[RaggedOptions],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def ragged_paged_attention(
    query: ArrayLike, key_cache: ArrayLike, value_cache: ArrayLike | None, lengths: ArrayLike, page_table: ArrayLike,
    cu_q_lens: ArrayLike, *, return_residual: bool, **options: Unpack[RaggedOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
# fmt: on
@debugging.checked_op(RaggedDecode.op, "out", "lse")
def ragged_paged_attention(
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike | None,
    lengths: ArrayLike,
    page_table: ArrayLike,
    cu_q_lens: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = True,
    local_window_size: WindowSize | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    tree_mask: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    num_splits: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
    return_residual: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """One step of a continuous-batching server: prompts, chunks, drafts and single tokens over one paged KV cache.

    The sequences may come in any order and any mix, and one compiled program serves them all. Write their new keys and
    values first, with `ragged_update_cache`. Shapes use `N` rows, `B` sequences, `H` query heads, `G` KV heads and the
    head dims `D` and `Dv`.

    Rows `cu_q_lens[b]` to `cu_q_lens[b + 1]` are the last tokens of sequence `b`, so row `n` has position
    `p = lengths[b] - (cu_q_lens[b + 1] - n)`, and key `j` has position `j`. A score is made in this order:
    `scale * q·k`, `soft_cap`, `score_mod`, then the masks. A row that sees no key gives zeros. A row that belongs to no
    sequence is padding: it may hold NaN, and gives zeros and an `lse` of `-inf`.

    The kernels have no backward pass. With `implementation` None or `"xla"`, derivatives run in `jax.numpy`; with a
    kernel's name they raise.

    Args:
      query: `[N, H, D]`, in float16, bfloat16, float32 or float64.
      key_cache: A pool `[pages, page_size, G, D]`, in the query's dtype, float8_e4m3fn or int8. `H` must be a multiple
        of `G`. Pages may have any size, and sequences may share them.
      value_cache: `[pages, page_size, G, Dv]`, in the query's dtype, float8_e4m3fn or int8. None means that `key_cache`
        is fused: it has `2 G` heads, each KV head's key and then its value, and is read in place.
      lengths: `[B]` integers: the tokens in each sequence, the new ones included. What lies past a length is ignored,
        NaN too. A length above `max_pages * page_size` still sets the rows' positions.
      page_table: `[B, max_pages]` integers. Token `j` of sequence `b` lies in page `page_table[b, j // page_size]`, and
        is masked if the pool has no such page.
      cu_q_lens: `[B + 1]` integers: each sequence's first row, and then the end of the last. A sequence may have no
        rows. It is skipped if its rows run backward, leave `0 .. N`, or start before an earlier sequence's end.
      scale: The softmax scale, which multiplies `q·k`: a finite number or a traced scalar. By default `D ** -0.5`.
      is_causal: Whether to keep only the keys `j <= p`, so that a new token does not see the new tokens after it.
      local_window_size: A static sliding window. `(left, right)` keeps the keys `p - left <= j <= p + right`. An int
        sets both sides, and None leaves a side unbounded. Keys before every row's window are ignored, so their pages
        can be reused.
      soft_cap: Logit soft-capping: a positive static number `c` replaces each score by `c * tanh(score / c)`.
      sinks: Attention sinks, `[H]`: one logit for each head, which joins the softmax's denominator and has no value.
      score_mod: A function `(score, batch, head, q_pos, kv_pos) -> score` of scalars, as in FlexAttention. `batch` is
        the sequence. It may close over arrays.
      tree_mask: Bool `[N, W]`, for speculative trees. In a sequence with at most `W` rows, entry `[n, c]` says whether
        row `n` sees that sequence's `c`-th new token. It is ANDed with the other masks. Longer sequences ignore it.
      key_scale: The dequantisation scale that multiplies the cached keys: a scalar or `[G]`. Pass the `scale` that
        `ragged_update_cache` was given. An int8 cache needs it.
      value_scale: The dequantisation scale of the cached values, in the same form as `key_scale`.
      num_splits: The split-KV schedule. None balances the whole batch over the GPU, so a sequence's last bits depend on
        the other sequences. A number cuts the keys of each sequence with at most 16 rows into up to that many splits,
        and leaves the others whole, which makes every result independent of the rest of the batch.
      precision: The precision of float32 matmuls, as in `jnp.matmul`; other dtypes ignore it. None follows
        `jax.default_matmul_precision`. On a GPU, `"highest"` is true float32 and anything lower is TF32.
      implementation: None picks the fastest implementation that supports the call. A name runs that one or raises:
        `"cuda"` (the best kernel for the GPU), `"cuda_sm80"` (the portable kernels, for Ampere and later) or `"xla"`
        (`jax.numpy`, on any platform). Metal has no kernel for this op.
      return_residual: Whether to also return `lse`, the log-sum-exp: the natural logarithm of the softmax's
        denominator.

    Returns:
      The output `[N, H, Dv]` in the query's dtype, or with `return_residual` the pair `(out, lse)`. `lse` is `[N, H]`
        in float32 (float64 for float64).

    Raises:
      ValueError: If a shape or a static value is invalid, or if the named implementation cannot run the call.
      TypeError: If an argument has the wrong type or dtype, or is traced where it must be static.

    Examples:
      The 20th token of one sequence, a whole prompt of 5 tokens, and two rows of padding:

      >>> import jax.numpy as jnp
      >>> import jaxattn
      >>> query = jnp.ones((8, 8, 64), jnp.bfloat16)
      >>> pool = jnp.ones((10, 16, 2, 64), jnp.bfloat16)
      >>> jaxattn.ragged_paged_attention(query, pool, pool, [20, 5], [[4, 7], [2, 0]], [0, 1, 6])[:, 0, 0].tolist()
      [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.0, 0.0]
    """
    with arguments.errors_from(RaggedDecode.op):
        operands = caches.RaggedOperands(query, lengths, page_table, cu_q_lens)
        operands.add_keys_and_values(key_cache, value_cache)
        operands.add_cache_scales(key_scale, value_scale)
        operands.add_tree_mask(tree_mask)
        operands.add_sinks(sinks)
        window = indices.window(local_window_size, arguments.flag("is_causal", is_causal))
        problem = decode.problem_of(
            RaggedDecode, operands, window, scale, soft_cap, score_mod, num_splits, precision, implementation
        )
        return_residual = arguments.flag("return_residual", return_residual)
    results = autodiff.apply(problem, operands.arrays)
    return (results["out"], results["lse"]) if return_residual else results["out"]
