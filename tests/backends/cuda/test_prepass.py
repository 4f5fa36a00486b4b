"""Which blocks the pre-pass lets the kernels skip, as read from its scratch, and that the results are right."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxattn._backends.cuda.attention import block_list
from jaxattn._backends.cuda.runtime import handler
from tests import support
from tests.support import compare

pytestmark = pytest.mark.parametrize("implementation", ["cuda", "cuda_sm80"], indirect=True)

LENGTH = 384
LOWEST = np.finfo(np.float32).min


def inputs(batch=1):
    return compare.inputs(batch=(batch,), q_len=LENGTH, heads=2, kv_heads=1, head_dim=128, dtype="bfloat16")


@dataclasses.dataclass
class Blocks:
    is_visited: np.ndarray
    rows: int
    columns: int

    def holding(self, pairs):
        """Which blocks hold any of the pairs `[..., T, S]`."""
        pairs = np.broadcast_to(pairs, (len(self.is_visited), LENGTH, LENGTH))
        pairs = np.logical_or.reduceat(pairs, np.arange(0, LENGTH, self.rows), 1)
        return np.logical_or.reduceat(pairs, np.arange(0, LENGTH, self.columns), 2)

    def assert_just(self, pairs):
        assert not self.is_visited.all()
        np.testing.assert_array_equal(self.is_visited, self.holding(pairs))


@pytest.fixture
def visited(implementation, monkeypatch):
    """Checks a forward pass, and gives its `Blocks`."""
    found, run = {}, handler.run

    def record(plan, arrays, gpu):
        outputs = run(plan, arrays, gpu)
        (name,) = (name for name in outputs if name.startswith("kinds"))
        jax.debug.callback(lambda kinds: found.update(kinds=np.asarray(kinds), name=name), outputs[name])
        return outputs

    def attend(*arrays, **options):
        out = jax.block_until_ready(support.bind(implementation)(*arrays, **options))
        jax.effects_barrier()
        compare.Expected(*arrays, **options, implementation=implementation).check_results(out=out)
        rows, columns = map(int, found["name"].split("_")[1:3])
        return Blocks(found["kinds"].reshape(-1, -(-LENGTH // rows), -(-LENGTH // columns)) != 0, rows, columns)

    jax.clear_caches()
    monkeypatch.setattr(handler, "run", record)
    yield attend
    jax.clear_caches()


def test_segment_ids_in_any_order(visited):
    """The ranges of all three blocks' ids overlap, but only the first and last share one."""
    ids = np.concatenate([np.resize(x, 128) for x in ([5, -9, 70], [0, 99, 6], [1, 71, 5, -8])]).astype(np.int32)
    visited(*inputs(), segment_ids=ids).assert_just(ids[:, None] == ids)


def test_block_mask(visited):
    pattern = [[[0, 0, 1], [0, 0, 0], [1, 1, 0]], [[1, 0, 0], [1, 0, 1], [0, 1, 0]]]
    visited(*inputs(), block_mask=np.array(pattern)).assert_just(np.kron(pattern, np.ones((128, 128))) != 0)


@pytest.mark.parametrize("warps", [1, 3])
def test_a_warp_bounds_a_mask_mod_over_several_blocks(visited, monkeypatch, warps):
    """The bounds settle some blocks, the range empties some, and others need their pairs tested or have a bias."""
    monkeypatch.setattr(block_list, "_RESIDENT_WARPS", warps)
    ids = np.int32([np.arange(LENGTH) // 256, np.resize([3, 9], LENGTH) + np.arange(LENGTH) // 128 % 2])
    table, seen = jax.numpy.asarray(ids), (ids[:, :, None] == ids[:, None]) & np.tri(LENGTH, dtype=bool)
    options = {"mask_mod": lambda b, h, i, j: table[b, i] - table[b, j] == 0, "is_causal": True}
    if warps > 1:
        options["bias"] = np.where(np.arange(LENGTH) < 128, -np.inf, 0).astype(np.float32)
        seen[..., :128] = False
    visited(*inputs(2), **options).assert_just(seen)


def test_mask_per_key(visited):
    keys = np.arange(LENGTH)
    mask = ((keys % 3 == 0) & (keys < 128)) | (keys >= 256)
    visited(*inputs(), mask=mask).assert_just(mask)


def padding_bias(*spans):
    keys = np.arange(LENGTH)
    is_real = np.array([(keys >= begin) & (keys < end) for begin, end in spans])[:, None, None]
    return np.where(is_real, compare.normal(is_real.shape), LOWEST)


def test_the_lowest_bias_is_skipped_only_beside_an_ordinary_key(visited):
    """With padding on the left, the first queries see nothing else, and average over it as a plain softmax does."""
    bias = padding_bias((0, 100), (256, LENGTH), (0, 0))
    is_past, is_ordinary = np.tri(LENGTH, dtype=bool), bias[:, 0] > LOWEST
    sees_none = ~(is_past & is_ordinary).any(-1, keepdims=True)
    visited(*inputs(3), bias=bias, is_causal=True).assert_just(is_past & (is_ordinary | sees_none))


@pytest.mark.parametrize("name", ["key", "value"])
def test_nan_behind_the_lowest_bias_still_shows(attend, name):
    arrays = dict(zip(("query", "key", "value"), inputs(3), strict=True))
    arrays[name][1, 333, 0, 5] = np.nan
    out = attend(**arrays, bias=padding_bias(*[(0, 100)] * 3), is_causal=True)
    assert np.isnan(out[:, 333:, :, 5].astype(np.float32)).all((1, 2)).tolist() == [False, True, False]


@pytest.mark.parametrize("bias_dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def test_gradients_with_the_lowest_bias(implementation, bias_dtype):
    bias = (padding_bias((0, 100), (200, LENGTH), (0, 0)) / 2).astype(bias_dtype)
    compare.check(implementation, *inputs(3), bias=bias, is_causal=True, return_residual=False)


@pytest.mark.parametrize("option", ["segment_ids", "block_mask"])
def test_too_many_blocks_for_one_launch(implementation, option):
    arrays = compare.inputs(batch=(1,), q_len=800, heads=1, kv_heads=1, head_dim=128, dtype="bfloat16")
    given = {"segment_ids": np.arange(800) // 170 % 3, "block_mask": compare.normal((7, 7)) > 0}
    compare.check(implementation, *arrays, **{option: given[option]})
