"""The GEMM kernels of `gguf.matmul`, which take more than 8 rows, and experts."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxattn
from jaxattn import gguf
from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.quant_matmul import sm80, sm90
from jaxattn._backends.cuda.quant_matmul.gemm.tiles import Shape
from jaxattn._quants.formats import FORMATS
from tests import simulator, support
from tests.support import meshes
from tests.support.quants import (
    EXACT,
    QTYPES,
    SIXTEEN_BITS,
    assert_product,
    assert_routed_product,
    random_bytes,
    random_matrix,
    random_rows,
    some_matrix,
)

each_family = pytest.mark.parametrize("implementation", ["cuda", "cuda_sm80"], indirect=True)
in_simulator = pytest.mark.skipif(not simulator.available() or support.has_gpu(), reason="needs the simulator")


@pytest.fixture
def matmul(implementation):
    return functools.partial(gguf.matmul, implementation=implementation)


def rounded_twice(dtype):
    """The error that weights with a rounded scale and a rounded product leave, at six standard deviations."""
    return 2.2 * float(jnp.finfo(dtype).eps)


def on_gpu_except(cases, *simulated):
    """Each case builds a kernel, so the simulator takes only some."""
    return [pytest.param(*case, marks=() if case in simulated else pytest.mark.gpu) for case in cases]


def with_weights(data, qtype):
    w = gguf.QuantizedMatrix.from_bytes(data, qtype)
    return w, np.asarray(gguf.dequantize(w), np.float64)


# ---------------------------------------------------------------- types and precision


@each_family
@pytest.mark.parametrize("qtype", QTYPES)
def test_each_type(matmul, qtype):
    """Every other row is NaN, which would show a read past the end of a row."""
    w, weights = some_matrix(qtype)
    x = random_rows((13, w.shape[1]))
    x[1::2] = np.nan
    out = np.asarray(matmul(x, w))
    assert np.isnan(np.float32(out[1::2])).all()
    assert_product(out[::2], x[::2], weights, tolerance=rounded_twice(x.dtype))


@each_family
@pytest.mark.parametrize(
    ("qtype", "x_dtype", "precision"),
    on_gpu_except(
        [
            *((qtype, "float16", None) for qtype in ("Q2_K", "Q8_0", "Q5_K", "IQ4_XS")),
            *((qtype, "float32", None) for qtype in ("Q6_K", "IQ4_NL")),
            ("Q4_K", "float16", "highest"),
            ("Q5_0", "bfloat16", "highest"),
            ("MXFP4", "float32", "highest"),
        ],
        ("Q2_K", "float16", None),
        ("Q4_K", "float16", "highest"),
        ("Q5_0", "bfloat16", "highest"),
        ("Q6_K", "float32", None),
    ),
)
def test_each_dtype(matmul, qtype, x_dtype, precision):
    w, weights = some_matrix(qtype)
    x = random_rows((13, w.shape[1]), x_dtype)
    tolerance = EXACT if precision else SIXTEEN_BITS if x_dtype == "float32" else rounded_twice(x_dtype)
    assert_product(matmul(x, w, precision=precision), x, weights, tolerance=tolerance)


@each_family
def test_highest_precision_keeps_every_bit(matmul):
    w, weights = some_matrix("Q5_1")
    columns = np.random.default_rng(0).permutation(w.shape[1])[:16]
    one_hot = np.eye(w.shape[1], dtype=np.float32)[columns]
    np.testing.assert_array_equal(matmul(one_hot, w, precision="highest"), weights[:, columns].T)
    x = random_rows(one_hot.shape, "float32")
    assert_product(matmul(x, w, precision="highest"), x, weights, tolerance=EXACT)


@each_family
def test_float16_rows_with_weights_beyond_its_range(matmul):
    """The weights grow along each row, so the sums so far must be rescaled."""
    data = [random_bytes("Q2_K", (65, 256), seed, 4.0**power) for seed, power in enumerate((7, 9, 11))]
    w, weights = with_weights(np.concatenate(data, axis=1), "Q2_K")
    x = (random_rows((13, 768), "float32") * np.repeat(2.0 ** np.array([-8, -12, -16]), 256)).astype(np.float16)
    assert abs(weights).max() > 16 * 65504
    assert_product(matmul(x, w), x, weights, tolerance=rounded_twice(x.dtype))


@each_family
def test_float16_rows_with_weights_below_its_range(matmul):
    w, weights = with_weights(random_bytes("MXFP4", (65, 576), deviation=2**-26), "MXFP4")
    x = random_rows((13, 576), "float16") * np.float16(8000)
    assert abs(weights).max() < 2**-25
    assert_product(matmul(x, w), x, weights, tolerance=rounded_twice(x.dtype))


# ---------------------------------------------------------------- tiles


@each_family
@pytest.mark.parametrize(
    ("rows", "features"),
    on_gpu_except([(250, 2), (33, 700), (9, 40000), (50, 40000), (100, 33000), (1100, 4000)], (250, 2), (33, 700)),
)
def test_any_number_of_rows(matmul, rows, features):
    w, weights = random_matrix("Q4_0", 64, 1824)
    x, picked = random_rows((rows, 1824)), np.arange(features) % 61
    out = np.asarray(matmul(x, w[picked]))
    assert_product(out[:, :61], x, weights[picked[:61]], tolerance=rounded_twice(x.dtype))
    # A repeated row may lie in a tile that is divided differently, and so round the other way.
    np.testing.assert_allclose(np.float32(out), np.float32(out)[:, picked], rtol=2**-7, atol=1e-3)


@in_simulator
@pytest.mark.sampled
@pytest.mark.parametrize(("arch", "sm_count"), [(90, 2), (90, 5), (90, 40), (86, 1), (80, 11)])
def test_divided_tiles_sum_in_a_fixed_order(arch, sm_count):
    """The CTAs take whole tiles, parts of two tiles, and parts from the middle of a tile."""
    w, weights = random_matrix("Q4_0", 64, 19 * 256)
    x, picked = random_rows((12, w.shape[1]), "float32"), np.arange(270) % 61
    with simulator.installed(arch, sm_count):
        run = functools.partial(gguf.matmul, x, w[picked], precision="highest", implementation="cuda")
        first = np.asarray(run())
        with simulator.reordered(1):
            np.testing.assert_array_equal(run(), first)
    assert_product(first, x, weights[picked], tolerance=EXACT)


@in_simulator
@pytest.mark.sampled
@pytest.mark.parametrize(("arch", "rows", "features"), [(90, 256, 128), (90, 128, 256), (90, 60, 256), (80, 128, 128)])
def test_the_tiles_of_large_matrices(arch, rows, features):
    """With one SM, a small call gets them."""
    w, weights = random_matrix("Q4_0", 65, 576)
    x, picked = random_rows((rows, 576)), np.arange(features) % 61
    with simulator.installed(arch, sm_count=1):
        assert_product(gguf.matmul(x, w[picked], implementation="cuda"), x, weights[picked])


@each_family
def test_a_stack_of_matrices_under_vmap(matmul):
    w, weights = random_matrix("Q4_0", 6, 65, 576)
    x = random_rows((6, 13, 576))
    for found, rows, matrix in zip(np.asarray(jax.vmap(matmul)(x, w)), x, weights, strict=True):
        assert_product(found, rows, matrix)


def shape_of(qtype, rows, addends=(1, 1), is_grouped=False):
    sizes = {"matrices": 1, "rows": rows, "out_features": 14336, "in_features": 4096}
    form = {"x_addends": addends[0], "w_addends": addends[1], "is_float16": False, "is_grouped": is_grouped}
    return Shape(format=FORMATS[qtype], **sizes, **form)


@pytest.mark.parametrize(("planner", "arch"), [(sm90, 90), (sm80, 80), (sm80, 86), (sm80, 100)])
def test_every_call_has_tiles_that_fit(planner, arch):
    gpu = Gpu(arch, 100)
    for call in itertools.product(QTYPES, (9, 60, 5000), ((1, 1), (2, 2), (1, 3), (3, 3)), (False, True)):
        assert planner.choose(shape_of(*call), gpu).shared_bytes(shape_of(*call)) <= gpu.shared_bytes


@pytest.mark.parametrize("planner", [sm80, sm90])
def test_few_kernels_serve_every_row_count(planner):
    assert len({planner.choose(shape_of("Q4_K", rows), Gpu(90, 132)) for rows in range(9, 9000, 7)}) <= 6


@pytest.mark.gpu
@each_family
def test_a_matrix_past_four_gigabytes(matmul):
    w, weights = random_matrix("Q8_0", 16, 8192)
    tall = jax.jit(lambda w: jax.tree.map(lambda rows: jnp.pad(rows, [(500_000, 0), (0, 0)]), w))(w)
    assert tall.nbytes > 2**32
    x = random_rows((13, 8192))
    assert_product(matmul(x, tall)[:, -16:], x, weights)


# ---------------------------------------------------------------- experts


def routings(tokens, slots, experts):
    rng = np.random.default_rng(0)
    yield rng.integers(-1, experts + 1, (tokens, slots))
    yield np.minimum(rng.geometric(0.5, (tokens, slots)) - 1, experts - 1)
    yield np.full((tokens, slots), experts - 1)
    yield np.resize([-(2**31), 2**31 - 1, experts, 0], (tokens, slots))
    yield np.full((tokens, slots), -1)


@each_family
@pytest.mark.parametrize(
    ("tokens", "x_slots", "x_dtype"),
    on_gpu_except(
        [(2, 1, "bfloat16"), (55, 3, "bfloat16"), (400, 1, "float16"), (3000, 3, "bfloat16"), (99, 1, "float32")],
        (2, 1, "bfloat16"),
        (55, 3, "bfloat16"),
    ),
)
def test_experts_with_any_imbalance_and_any_ids(matmul, tokens, x_slots, x_dtype):
    w, weights = random_matrix("Q4_0", 6, 65, 576)
    x = random_rows((tokens, x_slots, 576), x_dtype)
    for ids in routings(tokens, 3, 6):
        assert_routed_product(matmul(x, w, experts=np.int32(ids)), x, weights, ids)


@pytest.mark.parametrize("implementation", ["cuda"], indirect=True)
@pytest.mark.parametrize(("x_slots", "x_dtype"), [(1, "bfloat16"), (3, "float32")])
def test_few_rows_among_many_experts_go_to_the_gemv(matmul, x_slots, x_dtype):
    w, weights = random_matrix("Q4_0", 12, 65, 576)
    x = random_rows((2, x_slots, 576), x_dtype)
    for ids in routings(2, 3, 12):
        routed = functools.partial(matmul, w=w, experts=np.int32(ids), precision="highest")
        assert_routed_product(routed(x), x, weights, ids, tolerance=EXACT)
    assert [choice.kernel for choice in jaxattn.explain(routed, x, target="sm_90")] == ["jaxattn_quant_matmul_gemv"]


@each_family
def test_many_experts_and_many_rows(matmul):
    """The grouping has more experts than threads, and more ids than its warps take at once."""
    w, weights = random_matrix("Q4_0", 6, 65, 576)
    picked, rng = np.arange(1100 if support.has_gpu() else 40) % 6, np.random.default_rng(0)
    ids = np.where(rng.random((750, 3)) < 0.03, rng.integers(len(picked), size=(750, 3)), -1)
    x = random_rows((750, 1, 576))
    assert_routed_product(matmul(x, w[picked, :8], experts=np.int32(ids)), x, weights[picked, :8], ids)


@each_family
def test_nan_stays_in_its_row_and_its_expert(matmul):
    w, weights = random_matrix("Q4_0", 6, 65, 576)
    spoiled = jax.tree.map(lambda packed: packed.at[2].set(0xFFFF), w)
    x, ids = random_rows((55, 3, 576)), np.int32(next(routings(55, 3, 6)))
    is_clean = (ids != 2) & (np.arange(55) % 5 > 0)[:, None]
    out = np.asarray(matmul(np.where(is_clean[..., None], x, x * np.nan).astype(x.dtype), spoiled, experts=ids))
    assert not out[(ids < 0) | (ids > 5)].any()
    assert_routed_product(out[is_clean][:, None], x[is_clean][:, None], weights, ids[is_clean][:, None])


@each_family
def test_experts_under_vmap_and_grad(matmul):
    w, weights = random_matrix("Q4_0", 6, 65, 576)
    halves, ids = w[np.arange(6).reshape(2, 3)], np.int32([[[0, 3, 2]], [[-1, 0, 1]]])
    x, cotangent = random_rows((2, 1, 3, 576)), random_rows((2, 1, 3, 65))
    out, pull_back = jax.vjp(lambda x: jax.vmap(lambda x, w, ids: matmul(x, w, experts=ids))(x, halves, ids), x)
    (gradient,) = pull_back(cotangent)
    for i, own in enumerate((weights[:3], weights[3:])):
        assert_routed_product(out[i], x[i], own, ids[i])
        assert_routed_product(gradient[i], cotangent[i], own.swapaxes(1, 2), ids[i])


@in_simulator
@each_family
def test_sharded_experts(matmul):
    w, weights = random_matrix("Q4_0", 6, 65, 576)
    x, ids = random_rows((1, 1, 576)), np.int32([[5, 6, 1]])
    out, moves = meshes.run_sharded(
        lambda x, w, ids: matmul(x, w, experts=ids), meshes.mesh_of(meshes.AUTO), (x, w, ids), (P(), P("x"), P())
    )
    assert not moves
    assert_routed_product(out, x, weights, ids)


def test_too_many_experts_are_left_to_xla():
    w = gguf.QuantizedMatrix(support.shaped(2**14 + 1, 8, 24, dtype="uint16"), "Q8_0", 32)
    named = functools.partial(gguf.matmul, experts=np.arange(9000), implementation="cuda")
    (choice,) = jaxattn.explain(named, support.shaped(9000, 32), w, target="sm_90")
    assert choice.implementation == "xla"
    assert "up to 16384 experts" in choice.declined["cuda_sm80"]
