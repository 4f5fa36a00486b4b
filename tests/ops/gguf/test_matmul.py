"""`gguf.matmul`, on every implementation."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn
from jaxattn import gguf
from jaxattn._backends.xla import quant_matmul as fallback
from tests import simulator, support
from tests.support.quants import (
    BLOCKS,
    EXACT,
    QTYPES,
    SIXTEEN_BITS,
    assert_product,
    random_bytes,
    random_matrix,
    random_rows,
    some_matrix,
)

# On a GPU, XLA's matmul sums the 768 products one by one. Even rounded correctly, that leaves 4.4e-6 here.
ONE_BY_ONE = 2 * EXACT


# One GEMV kernel serves every GPU, so "cuda_sm80" would only repeat "cuda". test_gemm.py has the other kernels.
each_implementation = pytest.mark.parametrize("implementation", ["xla", "cuda"], indirect=True)


@pytest.fixture
def matmul(implementation):
    return functools.partial(gguf.matmul, implementation=implementation)


@each_implementation
@pytest.mark.parametrize("qtype", QTYPES)
def test_each_type(matmul, implementation, dtype, qtype):
    w, weights = some_matrix(qtype)
    tolerance = None if implementation == "xla" else SIXTEEN_BITS if dtype == "float32" else EXACT
    for rows in [8] if implementation == "xla" else [1, 8]:
        x = random_rows((rows, w.shape[1]), dtype)
        assert_product(matmul(x, w), x, weights, tolerance=tolerance)


@each_implementation
@pytest.mark.parametrize("qtype", QTYPES)
def test_highest_precision_rounds_nothing(matmul, qtype):
    w, weights = some_matrix(qtype)
    x = random_rows((5, w.shape[1]), "float32")
    assert_product(matmul(x, w, precision="highest"), x, weights, tolerance=EXACT)


@each_implementation
@pytest.mark.parametrize("qtype", ["Q5_1", "Q8_0", "Q3_K"])
def test_float16_at_the_top_of_its_range(matmul, qtype):
    """Sums of x, and its products with the quants, are far beyond that range."""
    data = random_bytes(qtype, (65, 768), deviation=2**-8)
    w = gguf.QuantizedMatrix.from_bytes(data, qtype)
    x = np.random.default_rng(0).uniform(30000, 65000, (2, 768)).astype(np.float16)
    assert_product(matmul(x, w), x, np.asarray(gguf.dequantize(w), np.float64))


@each_implementation
@pytest.mark.parametrize(
    ("qtype", "columns"),
    [(qtype, k) for qtype in QTYPES for k in ([32, 96, 576] if BLOCKS[qtype][0] == 32 else [256, 768])],
)
def test_nothing_is_read_past_the_end_of_a_row(matmul, qtype, columns):
    w, weights = random_matrix(qtype, 65, columns)
    x = np.ones((8, columns), jnp.bfloat16)
    assert np.isnan(np.asarray(matmul(np.full_like(x, np.nan), w), np.float32)).all()
    x[1::2] = np.nan
    assert_product(np.asarray(matmul(x, w))[::2], x[::2], weights)


@each_implementation
@pytest.mark.parametrize(("qtype", "features"), [("Q6_K", 1), ("Q5_1", 3), ("Q4_K", 65)])
def test_one_hot_rows_pick_columns(matmul, qtype, features):
    w, weights = some_matrix(qtype)
    columns = np.random.default_rng(0).permutation(w.shape[1])[:8]
    x = np.eye(w.shape[1], dtype=jnp.bfloat16)[columns]
    found = jax.jit(lambda x, w: [matmul(x[:rows], w[:features]) for rows in range(1, 9)])(x, w)
    for rows, out in enumerate(found, 1):
        np.testing.assert_array_equal(out, weights[:features, columns[:rows]].T.astype(jnp.bfloat16), strict=True)


@each_implementation
@pytest.mark.parametrize("batch", [(), (2, 1, 3), (3, 7), (0,), (2, 0)], ids=str)
def test_any_rank(matmul, batch):
    w, weights = some_matrix("Q4_0")
    x = random_rows((*batch, 576))
    assert_product(matmul(x, w), x, weights)


@each_implementation
@pytest.mark.parametrize("shape", [(0, 256), (3, 0)], ids=str)
def test_empty_matrix(matmul, shape):
    w, _ = random_matrix("Q4_K", *shape)
    x = np.ones((2, shape[1]), np.float32)
    out, pull_back = jax.vjp(lambda x: matmul(x, w), x)
    np.testing.assert_array_equal(out, np.zeros((2, shape[0]), np.float32), strict=True)
    np.testing.assert_array_equal(pull_back(out)[0], np.zeros_like(x), strict=True)


def test_float64(x64):
    w, weights = some_matrix("Q5_K")
    x = random_rows((2, 768), "float64")
    assert_product(gguf.matmul(x, w), x, weights, tolerance=1e-14)
    with pytest.raises(ValueError, match="x is float64"):
        jaxattn.explain(functools.partial(gguf.matmul, implementation="cuda"), x, w, target="sm_90")


@each_implementation
def test_strict_promotion(matmul):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        w, weights = random_matrix("Q3_K", 2, 256)
        x = random_rows((2, 256), "float32")
        assert_product(matmul(x, w), x, weights)


@each_implementation
@hypothesis.settings(max_examples=8)
@hypothesis.given(
    qtype=st.sampled_from(QTYPES),
    features=st.integers(1, 700),
    blocks=st.integers(1, 19),
    rows=st.integers(1, 11),
    dtype=st.sampled_from(["bfloat16", "float16", "float32"]),
    seed=st.integers(0, 99),
)
@pytest.mark.slow
def test_any_shape(matmul, qtype, features, blocks, rows, dtype, seed):
    w, weights = random_matrix(qtype, features, blocks * (224 if BLOCKS[qtype][0] == 32 else 256))
    x = random_rows((rows, w.shape[1]), dtype, seed)
    assert_product(matmul(x, w), x, weights)


@pytest.mark.skipif(not simulator.available() or support.has_gpu(), reason="needs the simulator, on the CPU")
@pytest.mark.parametrize(
    ("arch", "sm_count", "qtype", "dtype", "rows"),
    [
        (90, 1, "Q2_K", "float16", 7),  # An SM runs two CTAs of many rows.
        (80, 2, "Q4_0", "bfloat16", 2),  # An SM runs one.
        (90, 2, "Q5_1", "float32", 8),
        (90, 100, "Q4_K", "float16", 3),
        (86, 3, "Q8_0", "float32", 7),  # This GPU has the least shared memory, and this call needs the most.
        (120, 3, "Q8_0", "float32", 1),
    ],
)
def test_the_tiles_of_other_gpus(arch, sm_count, qtype, dtype, rows):
    w, weights = random_matrix(qtype, 213, 19 * 256)
    x = random_rows((rows, w.shape[1]), dtype)
    with simulator.installed(arch, sm_count, seed=sm_count):
        assert_product(gguf.matmul(x, w, precision="highest", implementation="cuda"), x, weights, tolerance=EXACT)


@pytest.mark.gpu
@pytest.mark.parametrize("qtype", QTYPES)
def test_a_large_matrix_repeats(qtype):
    w, weights = random_matrix(qtype, 1000, 4096)
    tall = w[np.arange(30000) % 1000]
    for x in (random_rows((1, 4096)), random_rows((8, 4096))):
        first, *rest = (np.asarray(gguf.matmul(x, tall, implementation="cuda")) for _ in range(10))
        assert_product(first[:, :1000], x, weights, tolerance=EXACT)
        assert all((out == np.tile(first[:, :1000], 30)).all() for out in [first, *rest])


@pytest.mark.gpu
def test_a_matrix_past_four_gigabytes():
    w, weights = random_matrix("Q8_0", 16, 8192)
    tall = jax.jit(lambda w: jax.tree.map(lambda rows: jnp.pad(rows, [(500_000, 0), (0, 0)]), w))(w)
    assert tall.nbytes > 2**32
    x = random_rows((1, 8192))
    assert_product(np.asarray(gguf.matmul(x, tall, implementation="cuda"))[:, -16:], x, weights, tolerance=EXACT)


# ---------------------------------------------------------------- who runs what


def test_the_gemv_takes_up_to_eight_rows():
    w, _ = some_matrix("Q4_0")

    def chosen(fn, *batch, target="sm_80"):
        x = jax.ShapeDtypeStruct((*batch, 576), "bfloat16")
        return [choice.kernel for choice in jaxattn.explain(fn, x, target=target)]

    named, gemv = functools.partial(gguf.matmul, w=w, implementation="cuda"), "jaxattn_quant_matmul_gemv"
    assert chosen(named, 2, 4) == chosen(jax.vmap(named), 8) == chosen(named, 8, target="sm_90") == [gemv]
    assert chosen(named, 9) == chosen(jax.vmap(named), 3, 3) == ["jaxattn_quant_matmul_sm80_gemm"]
    assert chosen(named, 9, target="sm_90") == ["jaxattn_quant_matmul_sm90_gemm"]
    assert chosen(jax.grad(lambda x: named(x).sum()), 1) == [gemv, None]
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        jaxattn.explain(named, np.ones((9, 576), np.float32), target="cpu")


def test_slices_of_the_matrix(monkeypatch):
    monkeypatch.setattr(fallback, "_SLICE_WEIGHTS", 20 * 768)
    w, weights = some_matrix("Q6_K")
    x, cotangent = random_rows((13, 768), "float32"), random_rows((13, 65), "float32")
    out, pull_back = jax.vjp(lambda x: gguf.matmul(x, w, precision="highest", implementation="xla"), x)
    assert_product(out, x, weights, tolerance=ONE_BY_ONE if support.has_gpu() else EXACT)
    assert_product(pull_back(cotangent)[0], cotangent, weights.T, tolerance=EXACT)


def test_the_dequantised_matrix_is_never_held():
    data = jax.ShapeDtypeStruct((65536, 32 * 144), np.uint8)
    w = jax.eval_shape(lambda data: gguf.QuantizedMatrix.from_bytes(data, "Q4_K"), data)
    step = jax.jit(jax.grad(lambda x, w: (gguf.matmul(x, w) ** 2).sum()))
    compiled = step.lower(jax.ShapeDtypeStruct((16, 8192), "float32"), w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * np.prod(w.shape) / 8


# ---------------------------------------------------------------- transformations


@each_implementation
@pytest.mark.parametrize("axes", [(0, None), (1, None), (None, 0), (0, 0)], ids=str)
def test_vmap(matmul, axes):
    w, weights = random_matrix("Q4_K", 2, 20, 256)
    x = random_rows((2, 2, 256))
    found = jax.vmap(matmul, axes)(x[0] if axes[0] is None else x, w[0] if axes[1] is None else w)
    for i in range(2):
        rows = x[0] if axes[0] is None else x.take(i, axes[0])
        assert_product(found[i], rows, weights[0 if axes[1] is None else i])


@each_implementation
def test_vmap_over_rows_of_vmap_over_experts(matmul):
    w, weights = random_matrix("Q4_K", 2, 20, 256)
    x = random_rows((3, 2, 256))
    found = jax.vmap(jax.vmap(matmul), (0, None))(x, w)
    for expert in range(2):
        assert_product(found[:, expert], x[:, expert], weights[expert])


@each_implementation
def test_traced_experts_and_scanned_layers(matmul):
    w, weights = random_matrix("Q4_K", 2, 20, 256)
    x = random_rows((2, 256))
    picked = jax.jit(jax.vmap(lambda row, i: matmul(row, w[i])))(x, np.array([1, 0]))
    scanned = jax.lax.map(lambda layer: matmul(x, layer), w)
    for i in range(2):
        assert_product(picked[i], x[i], weights[1 - i])
        assert_product(scanned[i], x, weights[i])


@each_implementation
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_gradient(matmul, dtype):
    w, weights = some_matrix("Q5_0")
    x, cotangent = random_rows((3, 576), dtype), random_rows((3, 65), dtype)
    gradient = jax.grad(lambda x, c: (matmul(x, w) * c).sum())
    assert_product(gradient(x, cotangent), cotangent, weights.T)
    assert_product(jax.vmap(gradient, (None, 0))(x[0], cotangent), cotangent, weights.T)


@each_implementation
def test_gradient_sums_over_the_experts_that_share_x(matmul):
    w, weights = random_matrix("Q4_K", 2, 20, 256)
    cotangent = random_rows((40,), "float32")
    found = jax.grad(lambda x: jax.vmap(matmul, (None, 0))(x, w).ravel() @ cotangent)(np.ones(256, np.float32))
    assert_product(found, cotangent, weights.reshape(40, 256).T)


@each_implementation
def test_second_derivative(matmul):
    w, weights = some_matrix("Q5_0")
    x, direction = random_rows((2, 576), "float32")
    gradient = jax.grad(lambda x: (matmul(x, w, precision="highest") ** 2).sum() / 2)
    found = jax.grad(lambda x: (gradient(x) * direction).sum())(x)
    assert_product(found, direction, weights.T @ weights, tolerance=1e-5)


def test_forward_mode():
    w, weights = some_matrix("Q5_0")
    x, tangent = random_rows((2, 3, 576), "float32")
    assert_product(jax.jvp(lambda x: gguf.matmul(x, w), [x], [tangent])[1], tangent, weights)


@pytest.fixture
def cpus(implementation):
    if implementation != "xla" and support.has_gpu():
        pytest.skip("needs several devices")
    return jax.devices("cpu")[:4]


@each_implementation
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_sharded_rows_are_not_gathered(matmul, cpus, kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=cpus)
    w, weights = random_matrix("Q6_K", 40, 256)
    x, cotangent = random_rows((6, 256), "float32"), random_rows((6, 40), "float32")

    def step(x, w, cotangent):
        out, pull_back = jax.vjp(lambda x: matmul(x, w), x)
        return out, *pull_back(cotangent)

    specs = P("data"), P("model"), P("data", "model")
    args = jax.device_put((x, w, cotangent), tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(*args).compile()
        out, gradient = compiled(*args)
    assert "all-gather" not in compiled.as_text()
    assert out.sharding.shard_shape(out.shape) == (3, 20)
    assert_product(out, x, weights)
    assert_product(gradient, cotangent, weights.T)


@each_implementation
def test_shard_map(matmul, cpus):
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Auto,), devices=cpus)
    w, weights = random_matrix("Q6_K", 40, 256)
    x, cotangent = random_rows((2, 256), "float32"), random_rows((2, 40), "float32")
    w = jax.device_put(w, NamedSharding(mesh, P("model")))
    split = jax.shard_map(matmul, mesh=mesh, in_specs=(P(), P("model")), out_specs=P(None, "model"))
    out, pull_back = jax.vjp(jax.jit(lambda x: split(x, w)), x)
    assert_product(out, x, weights)
    assert_product(pull_back(cotangent)[0], cotangent, weights.T)


# ---------------------------------------------------------------- bad arguments


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda w: {"x": np.ones((2, 512), np.float32)}, ValueError, r"K = 256, as w is \(20, 256\).*\(2, 512\)"),
        (lambda w: {"x": np.float32(1)}, ValueError, r"x must be \[..., K\]"),
        (lambda w: {"x": np.ones(256, np.int8)}, TypeError, "x must be float16.*int8"),
        (lambda w: {"w": np.ones((20, 256), np.uint8)}, TypeError, "w must be a QuantizedMatrix"),
        (lambda w: {"w": w}, ValueError, r"w must be \[N, K\].*w\[i\]"),
        (lambda w: {"w": jax.tree.map(lambda x: x[0, :, :64], w)}, ValueError, "split along its last axis"),
        (lambda w: {"w": jax.tree.map(lambda x: x[0].astype("bfloat16"), w)}, ValueError, "cannot be cast"),
        (lambda w: {"precision": "best"}, ValueError, "precision must be"),
        (lambda w: {"implementation": "fast"}, ValueError, "implementation must be"),
    ],
)
def test_bad_arguments(change, error, message):
    w, _ = random_matrix("Q4_K", 2, 20, 256)
    with pytest.raises(error, match=f"^gguf.matmul: .*{message}"):
        gguf.matmul(**{"x": np.ones(256, np.float32), "w": w[0]} | change(w))
