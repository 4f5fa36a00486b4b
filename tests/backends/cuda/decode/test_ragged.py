"""Edge cases of the kernels for a ragged batch: each way to schedule it, and each way to tile and load it."""

import functools

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn._backends.cuda.decode.sm80 import split_kv
from jaxattn._backends.cuda.decode.sm90 import ragged
from tests import simulator, support
from tests.backends.cuda.decode.test_sm80 import machine
from tests.support import compare, shaped
from tests.support.serving import Step

pytestmark = [
    pytest.mark.sampled,
    pytest.mark.skipif(not (support.has_gpu() or simulator.available()), reason="needs a GPU or the simulator"),
]

on_both = pytest.mark.parametrize("family", ["cuda", "cuda_sm80"])


@on_both
@pytest.mark.parametrize(
    ("sm_count", "sequences"),
    [
        (24, [(1, 3000)]),  # Many splits are combined, and some CTAs find no tile.
        (16, [(70, 1500), (2, 900), (66, 66)]),  # Long tiles are split, the first into parts that see no key.
        (3, [(b % 3, 1 + b % 40) for b in range(270)] + [(70, 90)]),  # The schedule takes two rounds of sequences.
    ],
    ids=["one", "long", "many"],
)
def test_schedules(family, sm_count, sequences):
    with machine(sm_count=sm_count, seed=sm_count):
        Step(sequences).check(family)


def test_a_group_that_does_not_divide_a_tile_and_heads_that_do_not_fill_a_panel():
    with machine():
        Step([(45, 300), (1, 700), (20, 20)], heads=7, kv_heads=1, head_dim=136, value_dim=72).check("cuda")


def test_wide_narrow_values():
    with machine():
        Step([(70, 200)], heads=2, kv_heads=1, value_dim=208, value_dtype="int8").check("cuda", value_scale=0.02)


def test_a_score_that_outgrows_the_first_blocks_maximum():
    step = Step([(40, 400), (1, 400)])
    step.query = (step.query * 24).astype(step.query.dtype)
    with machine():
        step.check("cuda")


def test_queries_outside_the_range_of_float16_beside_narrow_caches():
    step = Step([(64, 200)], key_dtype="float8_e4m3fn", value_dtype="int8", local_window_size=99)
    query = step.query
    for size in (2.0**-40, 2.0**40):
        step.query = (query * size).astype(query.dtype)
        with machine():
            step.check("cuda", key_scale=np.float32([0.01 / size] * 2), value_scale=np.float32([0.01] * 2))


def test_every_narrow_value_is_exact_in_a_long_tile():
    """Each row sees only its own token, so `out` is that token's value."""
    step = Step([(64, 64)], key_dtype="float8_e4m3fn", value_dtype="int8", local_window_size=0)
    step.pools[1][step.table[0, :4]] = np.resize(np.arange(-128, 128, dtype=np.int8), (4, 16, 2, 64))
    with machine():
        out, _ = step.run("cuda", key_scale=0.01, value_scale=1.0)
    compare.assert_within(out[:64, ::2], step.pools[1][step.table[0, :4]].reshape(64, 2, 64), 0)


@pytest.mark.parametrize(
    ("q_len", "dtype", "head_dim", "kernel"),
    [
        (8, "bfloat16", 128, split_kv.KERNEL),
        (512, "bfloat16", 128, ragged.KERNEL),
        (512, "float32", 128, split_kv.KERNEL),
        (512, "bfloat16", 60, split_kv.KERNEL),
        (512, "bfloat16", 512, split_kv.KERNEL),
    ],
)
def test_decoding_many_queries_takes_the_hopper_kernel(q_len, dtype, head_dim, kernel):
    query, cache = shaped(2, q_len, 32, head_dim, dtype=dtype), shaped(2, 4096, 8, head_dim, dtype=dtype)
    (choice,) = jaxattn.explain(jaxattn.decode_attention, query, cache, cache, target="sm_90")
    assert choice.kernel == kernel.name


@pytest.mark.gpu
@on_both
@pytest.mark.parametrize(
    "form",
    [
        {"heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 8, "is_fused": True},
        {"heads": 3, "kv_heads": 3, "head_dim": 256, "page_size": 64, "dtype": "float16"},
        {"heads": 4, "kv_heads": 1, "head_dim": 256, "key_dtype": "int8", "value_dtype": "int8", "is_fused": True},
        {"heads": 130, "kv_heads": 1, "head_dim": 32, "page_size": 1},
        {"heads": 4, "kv_heads": 2, "head_dim": 512},
    ],
    ids=str,
)
def test_forms_of_the_cache(family, form):
    scales = {"key_scale": 0.01, "value_scale": 0.02} if "key_dtype" in form else {}
    Step([(1, 700), (40 if form["heads"] > 8 else 140, 300), (7, 7), (16, 150)], **form).check(family, **scales)


@pytest.mark.gpu
@on_both
def test_a_captured_graph_follows_the_mix(family):
    """From its second run on, the program is replayed as a CUDA graph."""
    steps = [Step(x, rows=200, capacity=2048) for x in ([(1, 2000), (0, 0)], [(150, 900), (3, 70)], [(0, 5), (1, 1)])]
    attend = functools.partial(jaxattn.ragged_paged_attention, implementation=family, return_residual=True)
    run = jax.jit(attend, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    for step in steps * 2:
        step.check_results(family, *run(*step.arrays))


@pytest.mark.gpu
@on_both
def test_random_indices_stay_in_bounds_and_spare_the_first_sequence(family):
    """This is the test to run under compute-sanitizer. With `num_splits`, the first sequence keeps its very bits."""
    step, rng = Step([(70, 300)] + [(9, 500)] * 11, rows=300, local_window_size=(200, None)), np.random.default_rng(0)
    tree_mask, edges = rng.random((300, 16)) < 0.8, [-(2**31), 2**31 - 1, 2**30, -1, 0]
    first = [np.asarray(x[:70]) for x in step.check(family, tree_mask=tree_mask, num_splits=2)]
    for _ in range(20):
        for x, most in ((step.offsets[2:], 310), (step.lengths[1:], 600), (step.table[1:], len(step.pools[0]) + 3)):
            x[:] = np.where(
                rng.random(x.shape) < 0.1, rng.choice(edges, x.shape), np.sort(rng.integers(0, most, x.shape))
            )
        jax.block_until_ready(step.run(family, tree_mask=tree_mask))
        compare.assert_same_bits([x[:70] for x in step.run(family, tree_mask=tree_mask, num_splits=2)], first)
