"""Seeded steps of a server, with junk in all padding, and the comparison of `ragged_paged_attention` with the oracle.

Step([(1, 100), (40, 40), (0, 7)], page_size=5).check("cuda", soft_cap=3.0)    # Each sequence is (rows, length).
"""

import functools

import jax
import numpy as np

import jaxattn
from tests.support import compare, decoding


@functools.cache
def program(**static):
    """Steps with equal shapes and options share one compiled program."""
    return jax.jit(functools.partial(jaxattn.ragged_paged_attention, **static))


class Step:
    """The operands of one call. A test may change `offsets`, `table` and `pools` before it runs."""

    def __init__(
        self,
        sequences,
        *,
        rows=None,
        capacity=None,
        page_size=16,
        heads=4,
        kv_heads=2,
        head_dim=64,
        value_dim=None,
        dtype="bfloat16",
        key_dtype=None,
        value_dtype=None,
        is_fused=False,
        local_window_size=None,
        seed=0,
    ):
        self.counts, self.lengths = np.array(sequences, np.int32).T.copy()
        self.offsets = np.concatenate([[0], np.cumsum(self.counts)]).astype(np.int32)
        self.first_rows, self.is_fused, self.window = self.offsets[:-1].copy(), is_fused, local_window_size
        capacity = decoding.capacity_for(self.lengths, capacity, page_size)
        self.query = compare.normal((rows or self.offsets[-1] + 3, heads, head_dim), dtype, seed + 1)
        self.query[self.offsets[-1] :] = np.nan
        tokens = (len(sequences), capacity, kv_heads)
        self.key = decoding.cache((*tokens, head_dim), key_dtype or dtype, seed + 2)
        self.value = decoding.cache((*tokens, value_dim or head_dim), value_dtype or dtype, seed + 3)
        left = decoding.left_side(local_window_size)
        first_keys = 0 if left is None else np.clip(self.lengths, 0, 2**30) - self.counts - left
        self.pools, self.table = decoding.stored([self.key, self.value], self.lengths, page_size, first_keys)

    @property
    def arrays(self):
        pools = [decoding.fused(*self.pools), None] if self.is_fused else self.pools
        return self.query, *pools, self.lengths, self.table, self.offsets

    def run(self, implementation, **options):
        fixed = {"local_window_size": self.window, "implementation": implementation, "return_residual": True}
        traced = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
        return program(**fixed, **{name: x for name, x in options.items() if name not in traced})(
            *self.arrays, **traced
        )

    def check(self, implementation, **options):
        """Checks one call, and returns its `out` and `lse`."""
        out, lse = self.run(implementation, **options)
        self.check_results(implementation, out, lse, **options)
        return out, lse

    def check_results(self, implementation, out, lse, *, skipped=(), has_key=None, tree_mask=None, **options):
        """The sequences in `skipped` must count as padding, and `has_key [B, S]` says which keys are in the pool."""
        out, lse = np.asarray(out), np.asarray(lse)
        is_padding = np.ones(len(out), bool)
        for b in set(np.flatnonzero(self.counts)).difference(skipped):
            rows = slice(self.first_rows[b], self.first_rows[b] + self.counts[b])
            is_padding[rows] = False
            answer = self.expected(implementation, b, has_key=has_key, tree_mask=tree_mask, **options)
            answer.check_results(out=out[None, rows], lse=lse[None, rows])
        assert not out[is_padding].astype(np.float32).any() and np.isneginf(lse[is_padding]).all()

    def expected(self, implementation, b, *, has_key=None, tree_mask=None, score_mod=None, **options):
        """The oracle's answer for sequence `b` alone, as a batch of one."""
        count, length = int(self.counts[b]), int(self.lengths[b])
        rows, keys = slice(self.first_rows[b], self.first_rows[b] + count), slice(max(length, 1))
        key, value = self.key[None, b, keys], self.value[None, b, keys]
        mask = np.ones((count, key.shape[1]), bool) & (True if has_key is None else has_key[b, keys])
        if tree_mask is not None and count <= tree_mask.shape[1]:
            columns = np.arange(key.shape[1]) - (length - count)
            mask &= (columns < 0) | tree_mask[rows][:, columns.clip(0, count - 1)]
        if score_mod is not None:
            options["score_mod"] = lambda score, batch, *rest: score_mod(score, batch + b, *rest)
        options |= {"mask": mask, "local_window_size": self.window}
        return decoding.expected(implementation, self.query[None, rows], key, value, [length], **options)
