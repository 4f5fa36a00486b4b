"""`gguf.matmul` with experts or plain weights: its arguments, its transformations and its `jax.numpy` form."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxattn
from jaxattn import gguf
from tests.support import meshes, shaped
from tests.support.quants import random_matrix, random_rows

E, N, K = 6, 20, 32
matmul = functools.partial(gguf.matmul, precision="highest", implementation="xla")
each_kind = pytest.mark.parametrize("kind", ["quantised", "plain"])


def stack(kind, *shape):
    w, weights = random_matrix("Q8_0", *(shape or (E, N, K)))
    return w if kind == "quantised" else weights.astype(np.float32), weights


def routes(*shape):
    """Ids of which some are out of range on either side."""
    return np.random.default_rng(2).integers(-1, E + 1, shape, np.int32)


def chosen(weights, ids):
    """A matrix for each id."""
    padded = np.concatenate([weights, np.zeros_like(weights, shape=(1, *weights.shape[1:]))])
    return padded[np.where((ids >= 0) & (ids < len(weights)), ids, -1)]


def product(x, weights, ids):
    return np.einsum("...k,...nk->...n", np.asarray(x, np.float64), chosen(weights, np.asarray(ids)))


def assert_close(found, expected, tolerance=1e-5):
    assert found.shape == expected.shape
    np.testing.assert_allclose(np.float64(found), expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("rows", "ids"),
    [((9, 1), (9, 3)), ((9, 3), (9, 3)), ((9,), (9,)), ((), (4,)), ((), ()), ((2, 1, 3), (5, 1))],
    ids=str,
)
def test_rows_and_ids_broadcast(rows, ids):
    (w, weights), x, ids = stack("quantised"), random_rows((*rows, K), "float32"), routes(*ids) % E
    assert_close(matmul(x, w, experts=ids), product(x, weights, ids))


@each_kind
def test_any_imbalance_and_any_ids(kind):
    (w, weights), x = stack(kind), random_rows((50, 1, K), "float32")
    fills_most_tiles = np.repeat(np.arange(E), [25, 25, 25, 23, 1, 1]).reshape(50, 2)
    extremes = np.resize([-(2**31), 2**31 - 1, 2**32 + 1, 1], (50, 2))
    for ids in (
        routes(50, 2),
        np.full((50, 2), 0),
        np.full((50, 2), E - 1),
        fills_most_tiles,
        extremes,
        -(extremes**2),
    ):
        assert_close(matmul(x, w, experts=ids), product(x, weights, ids))
    assert not matmul(x, w, experts=np.full((50, 2), E, np.uint8)).any()


def test_nan_stays_in_its_row_and_its_expert():
    (w, weights), x, ids = stack("plain"), random_rows((50, 2, K), "float32"), routes(50, 2)
    is_clean = (ids != 2) & (np.arange(50) != 7)[:, None]
    poisoned = np.where(((ids < 0) | (ids >= E) | ~is_clean & (ids != 2))[..., None], np.nan, x)
    out, pull_back = jax.vjp(lambda x: matmul(x, jnp.asarray(w).at[2].set(np.nan), experts=ids), poisoned)
    assert_close(out[is_clean], product(x, weights, ids)[is_clean])
    assert np.isfinite(pull_back(jnp.ones_like(out))[0][ids != 2]).all()


@pytest.mark.parametrize(("tokens", "slots", "shape"), [(0, 2, (E, N, K)), (3, 0, (E, N, K)), (3, 2, (0, N, K))])
def test_empty_axes(tokens, slots, shape):
    (w, _), x = stack("quantised", *shape), np.ones((tokens, 1, K), np.float32)
    out, pull_back = jax.vjp(lambda x: matmul(x, w, experts=routes(tokens, slots)), x)
    np.testing.assert_array_equal(out, np.zeros((tokens, slots, N), np.float32), strict=True)
    np.testing.assert_array_equal(pull_back(out)[0], np.zeros_like(x), strict=True)


def test_derivatives():
    (w, weights), ids = stack("quantised"), routes(9, 3)
    (x, direction), cotangent = random_rows((2, 9, 1, K), "float32"), random_rows((9, 3, N), "float32")

    @jax.jit
    def derivatives(x):
        fn = functools.partial(matmul, w=w, experts=ids)
        gradient = jax.grad(lambda x: (fn(x) ** 2).sum() / 2)
        second = jax.grad(lambda x: (gradient(x) * direction).sum())(x)
        return jax.jvp(fn, [x], [direction])[1], *jax.vjp(fn, x)[1](cotangent), second

    def pulled_back(y):
        return product(y, weights.swapaxes(1, 2), ids).sum(1, keepdims=True)

    moved = product(direction, weights, ids)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = derivatives(x)
    for actual, expected in zip(found, (moved, pulled_back(cotangent), pulled_back(moved)), strict=True):
        assert_close(actual, expected)


def test_plain_weights_have_derivatives():
    (w, weights), ids = stack("plain"), routes(50, 2)
    x, cotangent = random_rows((50, 1, K), "float32"), random_rows((50, 2, N), "float32")
    fn = functools.partial(matmul, experts=ids)
    _, found = jax.vjp(fn, x, w)[1](cotangent)
    assert_close(found, np.einsum("tse,tsn,tk->enk", ids[..., None] == np.arange(E), np.float64(cotangent), x[:, 0]))
    assert_close(jax.jvp(fn, (x, w), (x, 2 * w))[1], 3 * product(x, weights, ids))


@pytest.mark.sampled
@pytest.mark.parametrize(("x_dtype", "w_dtype"), [("bfloat16",) * 2, ("float32", "bfloat16"), ("bfloat16", "float16")])
def test_a_plain_matrix_of_any_dtype_under_any_implementation(x_dtype, w_dtype):
    x, w = random_rows((2, 3, K), x_dtype), random_rows((N, K), w_dtype, 5)
    with jax.numpy_dtype_promotion("strict"):
        results = matmul(x, w, implementation="cuda"), matmul(x, w[None], experts=0, implementation="cuda")
    for found in results:
        assert found.dtype == x.dtype
        assert_close(found, np.float64(x) @ np.float64(w).T, max(float(jnp.finfo(x.dtype).eps), 1e-5))


def test_plain_weights_that_are_one_traced_number():
    x, w = random_rows((128, 512), "float32"), random_rows((256, 512), "float32")
    expected = np.full(256, 2 * np.float64(x).sum())
    assert_close(jax.jit(lambda x, t: matmul(x, jnp.full(w.shape, t)).sum(0))(x, 2.0), expected)
    moved = jax.jit(lambda x, w, t: jax.jvp(lambda t: matmul(x, w + t).sum(0), [t], [t])[1])(x, w, 2.0)
    assert_close(moved, expected)


@pytest.mark.sampled
@pytest.mark.parametrize("axes", [(0, None, 0), (None, 0, None), (0, 0, 0)], ids=str)
def test_vmap(axes):
    w, weights = stack("quantised", 2, E, N, K)
    x, ids = random_rows((2, 9, 1, K), "float32"), routes(2, 9, 3)
    args = (whole if axis == 0 else whole[0] for whole, axis in zip((x, w, ids), axes, strict=True))
    found = jax.vmap(lambda x, w, ids: matmul(x, w, experts=ids), axes)(*args)
    for i in range(2):
        own = (whole[i if axis == 0 else 0] for whole, axis in zip((x, weights, ids), axes, strict=True))
        assert_close(found[i], product(*own))


def sharded_step(x, w, ids, cotangent):
    out, pull_back = jax.vjp(lambda x: matmul(x, w, experts=ids), x)
    return out, *pull_back(cotangent)


@pytest.mark.sampled
@meshes.each_axis_type
@pytest.mark.parametrize("stack_spec", [P(None, "y"), P("y")], ids=["rows", "experts"])
def test_sharded_tokens_and_weights_are_not_gathered(axis_type, stack_spec):
    (w, weights), ids = stack("quantised"), routes(8, 3)
    x, cotangent = random_rows((8, 1, K), "float32"), random_rows((8, 3, N), "float32")
    specs = P("x"), stack_spec, P("x"), P("x", None, "y" if stack_spec[0] is None else None)
    (out, gradient), moves = meshes.run_sharded(sharded_step, meshes.mesh_of(axis_type), (x, w, ids, cotangent), specs)
    assert not moves
    assert_close(out, product(x, weights, ids))
    assert_close(gradient, product(cotangent, weights.swapaxes(1, 2), ids).sum(1, keepdims=True))


@pytest.mark.sampled
@meshes.each_axis_type
def test_tokens_go_to_experts_on_the_same_mesh_axis(axis_type):
    (w, weights), ids, x = stack("quantised"), routes(8, 3), random_rows((8, 1, K), "float32")
    mesh = meshes.mesh_of(axis_type)
    args = meshes.place(mesh, (x, w, ids), [P("x")] * 3)
    with jax.set_mesh(mesh):
        compiled = jax.jit(lambda x, w, ids: matmul(x, w, experts=ids)).lower(*args).compile()
    assert not re.search(r"u16\S* all-gather", compiled.as_text())
    assert_close(compiled(*args), product(x, weights, ids))


def test_expert_parallelism_in_shard_map():
    (w, weights), ids, x = stack("quantised"), routes(8, 3), random_rows((8, 1, K), "float32")

    def on_shard(x, w):
        return jax.lax.psum(matmul(x, w, experts=ids - jax.lax.axis_index("x") * w.shape[0]), "x")

    split = jax.shard_map(on_shard, mesh=meshes.mesh_of(meshes.AUTO), in_specs=(P(), P("x")), out_specs=P())
    out, pull_back = jax.vjp(jax.jit(lambda x: split(x, w)), x)
    assert_close(out, product(x, weights, ids))
    assert_close(pull_back(out)[0], product(out, weights.swapaxes(1, 2), ids).sum(1, keepdims=True))


def test_export_with_any_number_of_tokens():
    (w, weights), (tokens,) = stack("quantised"), jax.export.symbolic_shape("tokens")
    fn = jax.jit(lambda x, ids: matmul(x, w, experts=ids))
    exported = jax.export.export(fn)(shaped(tokens, 1, K, dtype="float32"), shaped(tokens, 2, dtype="int32"))
    x, ids = random_rows((300, 1, K), "float32"), routes(300, 2)
    assert_close(exported.call(x, ids), product(x, weights, ids))


@pytest.mark.sampled
@pytest.mark.parametrize("tokens", [16, 512])
def test_neither_all_experts_nor_a_matrix_for_each_token_is_held(tokens):
    w = jax.eval_shape(lambda x: gguf.QuantizedMatrix.from_bytes(x, "Q8_0"), shaped(256, 1024, 64 * 34, dtype="uint8"))
    step = jax.jit(jax.grad(lambda x, w, ids: (matmul(x, w, experts=ids) ** 2).sum()))
    compiled = step.lower(shaped(tokens, 1, 2048, dtype="float32"), w, shaped(tokens, 8, dtype="int32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * np.prod(w.shape) / 8


@each_kind
def test_explain(kind):
    w = stack(kind)[0]
    loss = jax.grad(lambda x: gguf.matmul(x, w, experts=routes(9, 3)).sum())
    choices = jaxattn.explain(loss, shaped(9, 1, K), target="cpu")
    assert [(x.op, x.backward, x.implementation) for x in choices] == [("gguf.matmul", x, "xla") for x in (False, True)]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"experts": np.zeros((9, 3))}, TypeError, "experts must have an integer dtype, but is float64"),
        ({"experts": routes(8, 3)}, ValueError, r"broadcast with the rows of x, \(9, 1\), but has shape \(8, 3\)\.$"),
        ({"x": np.ones((9, K), "f")}, ValueError, r"pass x\[..., None, :\]"),
        ({"x": np.ones((9, 1, N), "f")}, ValueError, r"K = 32, as w is \(6, 20, 32\)"),
        ({"w": np.ones((N, K), "f")}, ValueError, r"with experts, w must be \[E, N, K\]"),
        ({"w": np.ones((E, N, 34), np.uint8)}, TypeError, "a float array, but is an array uint8.*from_bytes"),
        ({"w": None}, TypeError, "a QuantizedMatrix or a float array, but is None"),
        ({"experts": None}, ValueError, "Pass experts"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"^gguf.matmul: .*{message}"):
        gguf.matmul(**{"x": np.ones((9, 1, K), "f"), "w": stack("quantised")[0], "experts": routes(9, 3)} | change)
