"""`block_mask`, and the `mask_mod`s that become one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxattn
from jaxattn._transforms import autodiff
from tests import support
from tests.support import compare, compare_mla

T, S, H = 270, 300, 2


def inputs(**changes):
    return compare.inputs(**{"q_len": T, "kv_len": S, "heads": H, "kv_heads": 1, "dtype": "bfloat16"} | changes)


def table(*leading, size, q_len=T, kv_len=S):
    rows, columns = np.broadcast_to(size, 2)
    return np.random.default_rng(0).random((*leading, -(-q_len // rows), -(-kv_len // columns))) < 0.45


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.metal
@pytest.mark.parametrize(
    "size", [64, (7, 20), on_gpu(128), on_gpu((128, 64)), on_gpu((16, 8)), on_gpu(1), on_gpu((256, 192))], ids=str
)
def test_block_sizes(implementation, size):
    compare.check(implementation, *inputs(), block_mask=table(2, H, size=size), block_size=size)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [128, 256, 512])
def test_every_kernel_with_other_masks(implementation, head_dim):
    others = {"is_causal": True, "bias": compare.normal((T, S), "bfloat16"), "mask_mod": lambda b, h, i, j: j % 7 != 0}
    compare.check(implementation, *inputs(head_dim=head_dim), block_mask=table(H, size=64), block_size=64, **others)


@pytest.mark.gpu
def test_mla(implementation):
    arrays = compare_mla.inputs(batch=(1,), q_len=T, kv_len=S, heads=H, kv_heads=H, head_dim=128, dtype="bfloat16")
    compare_mla.check(implementation, arrays, block_mask=table(H, size=128), q_offset=30)


@pytest.mark.parametrize("shape", [(), (5,), (5, 1), (2, 1, 1, 5)], ids=str)
def test_axes_broadcast(shape):
    entries = np.random.default_rng(1).integers(0, 3, shape) + (shape == ())
    compare.check("xla", *inputs(head_dim=8), block_mask=entries, block_size=64)


def test_rows_are_indices_and_not_positions():
    query, key, value = compare.ramp(4, 4, "float32")
    out = jaxattn.dot_product_attention(
        query, key, value, block_mask=np.eye(2, dtype=bool), block_size=2, q_offset=2, is_causal=True
    )
    compare.assert_rounds_to(out[0, :, 0, 0], [1.5, 1.5, 3.5, 3.5])


def test_nan_stays_in_its_blocks(implementation):
    query, key, value = inputs()
    entries = np.broadcast_to(np.eye(5, dtype=bool), (2, H, 5, 5))
    arguments = {"query": query, "key": key, "value": value, "block_mask": entries, "block_size": 64}
    run = compare.differentiated(lambda **given: support.bind(implementation)(**given), arguments)
    cotangent = compare.cotangents_for(query, key, value, "out")["out"]
    is_spoilt = (np.arange(S) == 70)[:, None, None]
    spoilt = {name: np.where(is_spoilt, np.nan, arguments[name]).astype(key.dtype) for name in ("key", "value")}
    clean, found = run(arguments, cotangent), run(arguments | spoilt, cotangent)
    assert np.isnan(found[0][:, 64:128]).all()
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(clean), strict=True):
        x, y = (np.delete(np.asarray(z, np.float64), np.s_[64:128], 1) for z in (x, y))
        compare.assert_within(x, y, 2**-6 * compare.largest(y))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"block_mask": np.ones((2, 3), bool)},
            ValueError,
            r"ceil\(T / 128\), ceil\(S / 128\)\] = \(2, 2, 3, 3\), but",
        ),
        ({"block_mask": np.ones((3, 3), bool), "block_size": (64, 32)}, ValueError, r"= \(2, 2, 5, 10\), but has"),
        ({"block_mask": np.ones((3, 3))}, TypeError, "block_mask must be bool or integer"),
        ({"block_size": 0}, ValueError, "block_size must be at least 1"),
        ({"block_size": (1, 2, 3)}, ValueError, r"block_size must be an int or a pair \(rows, columns\)"),
        ({"block_size": 64.0}, TypeError, "block_size must be an int"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        jaxattn.dot_product_attention(*inputs(), **options)


# ---------------------------------------------------------------- tables in a mask_mod

TABLE = table(2, H, size=64, q_len=512, kv_len=512)
MASK_MODS = {
    "table": (lambda t: lambda b, h, i, j: t[b, h, i // 64, j // 64], 0, (64, 64), False),
    "shifts": (lambda t: lambda b, h, i, j: t[0, h, i >> 7, j >> 6], 128, (128, 64), False),
    "and causal": (lambda t: lambda b, h, i, j: (j <= i) & t[0, 0, i // 128, j // 128] & (j > 3), 64, (64, 128), True),
    "arithmetic": (lambda t: lambda b, h, i, j: i // 64 >= j // 192, 0, (64, 192), False),
    "or": (lambda t: lambda b, h, i, j: t[b, h, i // 64, j // 64] | (i == j), 0, None, True),
    "remainder": (lambda t: lambda b, h, i, j: t[b, h, i // 64, j // 64] ^ (i % 64 == 0), 0, None, True),
    "shifted": (lambda t: lambda b, h, i, j: t[b, h, (i + 1) // 64, j // 64], 0, None, True),
    "odd offset": (lambda t: lambda b, h, i, j: t[b, h, i // 64, j // 64], 3, None, True),
    "negative offset": (lambda t: lambda b, h, i, j: i // 64 >= j // 64 - 1, -64, None, True),
}
"""Each has its function of the table, `q_offset`, the block size that it gets, and whether a `mask_mod` remains."""


@pytest.mark.parametrize("name", MASK_MODS)
def test_a_table_in_a_mask_mod_becomes_a_block_mask(name, monkeypatch):
    make, q_offset, block_size, remains = MASK_MODS[name]
    problems, apply = [], autodiff.apply
    monkeypatch.setattr(autodiff, "apply", lambda problem, arrays: problems.append(problem) or apply(problem, arrays))
    arrays = inputs(head_dim=8, dtype="float32")
    attend = jax.jit(lambda t: jaxattn.dot_product_attention(*arrays, mask_mod=make(t), q_offset=q_offset))
    compare.Expected(*arrays, mask_mod=make(TABLE), q_offset=q_offset).check_results(out=attend(TABLE))
    assert (problems[0].block_size, problems[0].mask_mod is not None) == (block_size, remains)


def transformed(how, make_mask_mod, arrays, captured):
    """Attends under a transformation of two sequences, with a `mask_mod` that captures an array for each."""

    def attend(query, key, value, x):
        return jaxattn.dot_product_attention(query, key, value, mask_mod=make_mask_mod(x))

    if how == "vmap":
        return jax.jit(jax.vmap(attend))(*arrays, captured[:, None])
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])):
        placed = *jax.device_put(arrays, P("x")), jax.device_put(captured, P("x") if how == "shard_map" else P())
        return jax.jit(jax.shard_map(attend, out_specs=P("x")) if how == "shard_map" else attend)(*placed)


@pytest.mark.parametrize("how", ["vmap", "shard_map", "explicit"])
def test_a_table_in_a_mask_mod_under_transformations(how):
    arrays = inputs(head_dim=8, dtype="float32")
    out = transformed(how, lambda t: lambda b, h, i, j: t[b, h, i // 64, j // 64], arrays, TABLE)
    compare.Expected(*arrays, block_mask=jnp.asarray(TABLE[..., :5, :5]), block_size=64).check_results(out=out)
