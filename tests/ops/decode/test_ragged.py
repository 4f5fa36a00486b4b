"""`ragged_paged_attention` against the oracle, on every implementation. All padding holds junk."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn
from tests import support
from tests.ops.decode.test_decode import with_holes
from tests.ops.decode.test_transforms import devices_for
from tests.support import compare, shaped
from tests.support.serving import Step

# A token whose keys are split, a chunk, a sequence with no rows, a draft, a prompt and a first token.
MIX = [(1, 2100), (70, 333), (0, 40), (5, 131), (19, 19), (1, 1)]
SMALL = [(1, 200), (70, 140), (3, 3), (4, 60)]
SIZES = {"rows": 80, "capacity": 208}


@pytest.mark.parametrize(
    "page_size", [16, pytest.param(5, marks=pytest.mark.gpu), pytest.param(384, marks=pytest.mark.gpu)]
)
def test_a_mixed_batch(implementation, page_size):
    Step(MIX, page_size=page_size).check(implementation)


@pytest.mark.gpu
def test_each_dtype(implementation, dtype):
    Step(SMALL, heads=6, head_dim=128, dtype=dtype).check(implementation)


def test_any_mix_with_the_same_shapes(implementation):
    for sequences in (SMALL, [(1, 208)] * 4, [(0, 9), (80, 208), (0, 0), (0, 5)], [(0, 9)] * 4, [(20, 20)] * 4):
        Step(sequences, **SIZES).check(implementation)


def test_every_option_at_once(implementation):
    slopes, shifts = np.float32([0.1, 0.02, 0, -0.01]), np.float32([1, -2, 3, 0, 5, 4])

    def alibi(score, batch, head, q_pos, kv_pos):
        xp = np if isinstance(score, np.ndarray) else jnp
        return score + xp.asarray(slopes)[head] * (kv_pos - q_pos) + xp.asarray(shifts)[batch]

    step = Step(MIX, local_window_size=(37, None), is_fused=True)
    options = {"sinks": np.float32([-np.inf, 0.5, 7, -2]), "scale": np.array(0.2, np.float32), "soft_cap": 4.0}
    step.check(implementation, **options, score_mod=alibi, tree_mask=compare.normal((len(step.query), 19)) > 0)


@pytest.mark.parametrize("window", [(None, 3), pytest.param(None, marks=pytest.mark.gpu)], ids=str)
def test_without_causality(implementation, window):
    Step(SMALL, local_window_size=window).check(implementation, is_causal=False)


def test_a_tree_of_drafts(implementation):
    """Tokens 1 and 2 follow token 0, and token 3 follows token 1. The prompt is too long for the mask."""
    _, key, value = compare.ramp(1, 16, "bfloat16")
    tree = np.zeros((9, 4), bool)
    tree[:4] = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 1], [1, 1, 0, 1]]
    indices = np.int32([6, 5]), np.int32([[0], [0]]), np.int32([0, 4, 9])
    query = np.zeros((9, 1, 64), "bfloat16")
    out = jaxattn.ragged_paged_attention(query, key, value, *indices, tree_mask=tree, implementation=implementation)
    compare.assert_rounds_to(out, np.reshape([2, 2.5, 11 / 4, 16 / 5, 1, 1.5, 2, 2.5, 3], (9, 1, 1)))


@pytest.mark.parametrize(
    ("key_dtype", "value_dtype"), [("float8_e4m3fn", "int8"), pytest.param("int8", None, marks=pytest.mark.gpu)]
)
def test_narrow_caches(implementation, key_dtype, value_dtype):
    scales = {"key_scale": np.float32([1 / 64, -1 / 100]), "value_scale": np.array(0.03, np.float32)}
    Step(MIX, key_dtype=key_dtype, value_dtype=value_dtype).check(implementation, **scales)


@pytest.mark.parametrize(
    "num_splits", [3, pytest.param(1, marks=pytest.mark.gpu), pytest.param(1000, marks=pytest.mark.gpu)]
)
def test_with_num_splits_no_bit_depends_on_the_other_sequences(implementation, num_splits):
    step = Step([(9, 150), (1, 700), (70, 300), (5, 400), (30, 700)])
    before = step.check(implementation, num_splits=num_splits)
    step.offsets[0], step.offsets[-1], step.lengths[0], step.lengths[-1] = 8, 87, 1, 704
    step.query[:9] = step.query[85:] = np.nan
    after = step.run(implementation, num_splits=num_splits)
    compare.assert_same_bits([x[9:85] for x in before], [x[9:85] for x in after])


@pytest.mark.parametrize(
    ("offsets", "skipped"),
    [
        ([0, 1, 71, 74, 81], [3]),
        ([-1, 1, 71, 74, 78], [0]),
        ([0, 1, 2**31 - 1, 74, 78], [1, 2]),
        ([0, 1, -(2**31), 74, 78], [1, 2]),
        ([0, 1, 71, 0, 0], [2, 3]),
        ([0, 1, 71, 5, 78], [2, 3]),
        ([80, 71, 1, 0, -5], [0, 1, 2, 3]),
    ],
    ids=str,
)
def test_a_sequence_with_bad_offsets_is_skipped(implementation, offsets, skipped):
    step = Step(SMALL, **SIZES)
    step.offsets = np.int32(offsets)
    step.check_results(implementation, *step.run(implementation), skipped=skipped)


@pytest.mark.parametrize("lengths", [(0, 30, -(2**31), 2), (209, 240, 2**31 - 1, -1)], ids=str)
def test_lengths_below_the_rows_or_above_the_table(implementation, lengths):
    Step([(rows, length) for (rows, _), length in zip(SMALL, lengths, strict=True)], **SIZES).check(implementation)


@pytest.mark.parametrize("page_size", [16, 13])
def test_pages_outside_the_pool_are_hidden(implementation, page_size):
    step = Step([(70, 200), (2, 140), (1, 190), (4, 60)], page_size=page_size, **SIZES)
    step.table, is_kept = with_holes(step.table, len(step.pools[0]))
    step.check_results(implementation, *step.run(implementation), has_key=is_kept.repeat(page_size, 1))


@pytest.mark.parametrize(
    "axis",
    [
        "rows",
        "heads",
        "batch",
        "table",
        "pages",
        *(pytest.param(x, marks=pytest.mark.gpu) for x in ("head_dim", "value_dim")),
    ],
)
@pytest.mark.sampled
def test_an_axis_of_size_zero(axis):
    sizes = {"rows": 2, "heads": 2, "batch": 1, "table": 1, "pages": 4, "head_dim": 8, "value_dim": 8, axis: 0}
    rows, heads, batch, table, pages, head_dim, value_dim = sizes.values()
    pools = [np.ones((pages, 3, 1, dim), np.float32) for dim in (head_dim, value_dim)]
    indices = np.full(batch, 3), np.zeros((batch, table), np.int32), np.arange(batch + 1) * rows
    query, options = np.zeros((rows, heads, head_dim), np.float32), {"is_causal": False, "return_residual": True}
    with support.running("cuda"):
        out, lse = jaxattn.ragged_paged_attention(query, *pools, *indices, **options, implementation="cuda")
    has_keys = 0 not in (batch, table, pages)
    compare.assert_within(out, np.full((rows, heads, value_dim), float(has_keys)), 1e-6)
    compare.assert_within(lse, np.full((rows, heads), np.log(3) if has_keys else -np.inf), 1e-5)


@pytest.mark.parametrize("shares_pools", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_vmap_is_a_loop(implementation, shares_pools):
    steps = [
        Step([(rows, 200), (9, 140), (3, 3), (72 - rows, 80)], rows=90, seed=0 if shares_pools else rows)
        for rows in (1, 70)
    ]
    axes = (0, None, None, 0, 0, 0) if shares_pools else (0,) * 6
    both = zip(axes, steps[0].arrays, steps[1].arrays, strict=True)
    arrays, sinks = [x if axis is None else np.stack([x, y]) for axis, x, y in both], compare.normal((2, 4))

    def run(sinks, *arrays):
        return jaxattn.ragged_paged_attention(*arrays, sinks=sinks, implementation=implementation, return_residual=True)

    outs, lses = jax.jit(jax.vmap(run, (0, *axes)))(sinks, *arrays)
    for i, step in enumerate(steps):
        step.check_results(implementation, outs[i], lses[i], sinks=sinks[i])


@pytest.mark.parametrize("how", ["explicit", "auto"])
def test_sharding_a_fused_pool_over_heads_gathers_nothing(implementation, how):
    mesh = jax.sharding.Mesh(
        devices_for(implementation), "x", axis_types=AxisType.Auto if how == "auto" else AxisType.Explicit
    )
    step, specs = Step(SMALL, is_fused=True), (P(None, "x"), P(None, None, "x"), None, P(), P(), P())
    run = functools.partial(jaxattn.ragged_paged_attention, implementation=implementation, return_residual=True)
    args = jax.device_put(step.arrays, tuple(None if spec is None else NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        compiled = jax.jit(run).lower(*args).compile()
        step.check_results(implementation, *compiled(*args))
    assert "all-gather" not in compiled.as_text()


@pytest.mark.slow
def test_gradients_reach_the_rows_in_use():
    step = Step([(1, 30), (70, 90)], head_dim=8, dtype="float32")
    cotangent = compare.normal(step.query.shape, seed=9)
    run = functools.partial(jaxattn.ragged_paged_attention, precision="highest")
    gradient = np.asarray(jax.jit(jax.grad(lambda q: (run(q, *step.arrays[1:]) * cotangent).sum()))(step.query))
    for b, rows in enumerate((slice(0, 1), slice(1, 71))):
        answer = step.expected("xla", b, precision="highest")
        answer.check_gradients({"query": gradient[None, rows]}, {"out": cotangent[None, rows]})
    assert not gradient[71:].any()


def test_the_memory_of_jax_numpy_follows_the_tokens():
    """Padding each of the sequences to all the rows would take 64 times the queries, and gathering its keys 128."""
    query, pool = shaped(4096, 8, 64, dtype="float32"), shaped(512, 16, 1, 64, dtype="float32")
    indices = [shaped(*shape, dtype="int32") for shape in ((64,), (64, 2048), (65,))]
    run = jax.jit(functools.partial(jaxattn.ragged_paged_attention, implementation="xla"))
    assert run.lower(query, pool, pool, *indices).compile().memory_analysis().temp_size_in_bytes < 4 * 4 * query.size
