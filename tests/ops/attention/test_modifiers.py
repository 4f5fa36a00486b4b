"""`score_mod` and `mask_mod`: what they are shown, what they capture, and when they are compiled again."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn
from tests import support
from tests.support import compare
from tests.support.compare import normal

pytestmark = pytest.mark.metal

on_xla = functools.partial(jaxattn.dot_product_attention, implementation="xla", precision="highest")


def small(dtype):
    return compare.inputs(q_len=6, kv_len=7, head_dim=8, dtype=dtype)


SMALL = small("float32")


def test_counters(implementation, finest):
    def score_mod(s, b, h, p, j):
        return s + ((3 * b + 5 * h + 7 * p + 11 * j) % 13) / 4

    options = {"score_mod": score_mod, "mask_mod": lambda b, h, p, j: (j < p + 20 * b) | (j == h)}
    arrays = compare.inputs(batch=(2, 2), q_len=260, kv_len=300, head_dim=8, dtype=finest)
    offsets = np.array([[0, -70], [5, 31]], np.int32)
    compare.check(implementation, *arrays, **options, q_offset=offsets, for_oracle={"score_mod_slope": lambda *_: 1})


def test_gradients_of_captured_arrays(implementation, attend, finest):
    arrays = compare.inputs(q_len=270, kv_len=290, head_dim=8, dtype=finest)
    table, gains, buckets = normal((4, 9), seed=3), normal(2, seed=4), np.arange(600) // 70
    cotangents = compare.cotangents_for(*arrays, "out")

    def loss(fn, table, gains):
        return (fn(table, gains, jnp.asarray(buckets)) * cotangents["out"].astype(np.float32)).sum()

    def modified(table, gains, buckets):
        return attend(*arrays, score_mod=lambda s, b, h, p, j: s + gains[b] * jnp.sin(table)[h, buckets[p - j + 300]])

    def biased(table, gains, buckets):
        distance = np.arange(270)[:, None] - np.arange(290) + 300
        return attend(*arrays, gains[:, None, None, None] * jnp.sin(table)[:, buckets[distance]])

    actual, expected = (jax.jit(jax.grad(functools.partial(loss, f), (0, 1)))(table, gains) for f in (modified, biased))
    # float16 and TF32 both round to 11 bits, and the two gradients round in different places.
    is_exact = implementation == "xla" and not support.has_gpu()
    for x, y in zip(actual, expected, strict=True):
        compare.assert_within(x, y, (1e-4 if is_exact else 2**-8) * compare.largest(y))


def test_a_modifier_may_be_nan_where_keys_are_hidden(implementation, finest):
    def slope(s, b, h, p, j):
        return 1 / np.sqrt(np.maximum(p - j, 0) + 1)

    for_oracle = {"score_mod": lambda s, *counters: s * slope(s, *counters), "score_mod_slope": slope}
    options = {"score_mod": lambda s, b, h, p, j: s / jnp.sqrt(p - j + 1), "is_causal": True}
    compare.check(implementation, *small(finest), **options, for_oracle=for_oracle)


def test_control_flow_and_custom_derivatives(implementation, finest):
    def score_mod(s, b, h, p, j):
        return lax.cond(p > j, jax.nn.relu, lambda x: lax.fori_loop(0, 2, lambda _, y: 2 * y, x), s)

    def slope(s, b, h, p, j):
        return np.where(p > j, s > 0, 4)

    for_oracle = {"score_mod": lambda s, *counters: s * slope(s, *counters), "score_mod_slope": slope}
    compare.check(implementation, *small(finest), score_mod=score_mod, for_oracle=for_oracle)


def t5_bucket(distance):
    size = jnp.abs(distance)
    far = 8 + 8 * jnp.log(jnp.maximum(size, 1) / 8) / jnp.log(128 / 8)
    return jnp.where(size < 8, size, jnp.minimum(far.astype(int), 15))


def squared_distance(p, j):
    return (p // 16 - j // 16) ** 2 + (p % 16 - j % 16) ** 2


# Masks whose float arithmetic lands exactly on a threshold, each with the same mask in NumPy's integers or floats.
F32, BF16 = np.float32, jnp.bfloat16
QUOTIENT = 6  # The index of the mask that divides.
ON_A_THRESHOLD = [
    (lambda p, j: squared_distance(p, j) ** 0.5 < 5, lambda p, j: squared_distance(p, j) < 25),
    (lambda p, j: lax.rsqrt(1.0 * p + j) >= 0.125, lambda p, j: p + j <= 64),
    (lambda p, j: (10.0 ** (p % 4)).astype(int) % 100 <= j % 16, lambda p, j: 10 ** (p % 4) % 100 <= j % 16),
    (lambda p, j: jnp.exp2(p % 24).astype(int) % 7 == j % 7, lambda p, j: 2 ** (p % 24) % 7 == j % 7),
    (lambda p, j: jnp.floor(jnp.log2(1 + j)) == p % 9, lambda p, j: (1 + j) >> (p % 9) == 1),
    (lambda p, j: t5_bucket(p - j) >= 10 + p % 3 * 2, lambda p, j: abs(p - j) >= 16 << p % 3),
    (lambda p, j: (p / (j + 1)) % 1 == 0, lambda p, j: p % (j + 1) == 0),
    (lambda p, j: 0.1 * p - 0.1 * j >= 0.5, lambda p, j: F32(0.1) * F32(p) - F32(0.1) * F32(j) >= 0.5),
    (lambda p, j: p * 0.1 * 0.3 > j * 0.03, lambda p, j: F32(p) * F32(0.1) * F32(0.3) > F32(j) * F32(0.03)),
    (lambda p, j: p // 2.5 == j // 2.5, lambda p, j: 2 * p // 5 == 2 * j // 5),
    (lambda p, j: (p.astype(BF16) * 3).astype(F32) >= 3 * j, lambda p, j: F32((3.0 * p).astype(BF16)) >= 3 * j),
    (
        lambda p, j: lax.fori_loop(0, 2, lambda _, x: lax.cond(j > 0, lambda: x - 0.1 * j, lambda: x), 0.2 * p) > 0,
        lambda p, j: F32(0.2) * F32(p) - F32(0.1) * F32(j) - F32(0.1) * F32(j) > 0,
    ),
]


@pytest.mark.slow
def test_float_arithmetic_decides_a_mask_exactly(implementation, finest):
    """Each head has one mask. jax.numpy's own quotients are approximate on a GPU, so there it skips that mask."""
    is_approximate = implementation == "xla" and support.has_gpu()
    cases = [case for i, case in enumerate(ON_A_THRESHOLD) if not (is_approximate and i == QUOTIENT)]
    keeps = np.stack([exact(*np.indices((256, 256))) for _, exact in cases])
    assert keeps[0].sum() == 13552

    def mask_mod(b, h, p, j):
        return lax.select_n(h, *(mask(p, j) for mask, _ in cases))

    arrays = compare.inputs(batch=(1,), q_len=256, heads=len(cases), kv_heads=1, head_dim=8, dtype=finest)
    compare.check(implementation, *arrays, mask_mod=mask_mod, for_oracle={"mask_mod": lambda *_: keeps[None]})


def test_what_stays_in_the_kernel(implementation, finest):
    """It has an index from a logarithm, the exact GELU, a float remainder, 20 constants and a long loop in a branch."""
    table, rates, edges = normal(16), normal(512, deviation=0.1), np.array([*range(1, 9), 12, 16, 23, 32, 46, 64, 91])

    def mask_mod(b, h, p, j):
        return sum((p + j) % n for n in range(3, 23)) % 3 != 0

    def score_mod(s, b, h, p, j):
        def decayed():
            return lax.scan(lambda total, x: (0.9 * total + jnp.arctan(x), None), 1.0, rates)[0]

        gain = jnp.asarray(table)[t5_bucket(p - j)] + lax.cond(p > j, decayed, lambda: 0.0)
        return jax.nn.gelu(s, approximate=False) * gain + (p - j) % 2.5

    def gain(p, j):
        decayed = np.arctan(rates) @ 0.9 ** np.arange(511, -1, -1)
        return table[np.searchsorted(edges, abs(p - j), side="right")] + (p > j) * decayed

    def below(s):
        return np.vectorize(math.erfc)(-np.float64(s) / math.sqrt(2)) / 2

    def slope(s, b, h, p, j):
        return (below(s) + s * np.exp(-s * s / 2) / math.sqrt(2 * math.pi)) * gain(p, j)

    for_oracle = {
        "score_mod": lambda s, b, h, p, j: s * below(s) * gain(p, j) + (p - j) % 2.5,
        "score_mod_slope": slope,
    }
    arrays = compare.inputs(batch=(1,), q_len=20, kv_len=140, heads=2, head_dim=8, dtype=finest)
    compare.check(implementation, *arrays, score_mod=score_mod, mask_mod=mask_mod, for_oracle=for_oracle)


def test_constant_modifiers(attend, finest):
    query, key, _ = small(finest)
    value = compare.ramp(6, 7, finest, batch=2, heads=2)[2]
    compare.assert_rounds_to(attend(query, key, value, score_mod=lambda *_: 0, mask_mod=lambda *_: True), 4)
    compare.assert_rounds_to(attend(query, key, value, mask_mod=lambda *_: False), 0)


def favoured_key(score_mod):
    query, key, value = compare.ramp(1, 4, "float32", head_dim=1)
    return round(on_xla(query, key, value, score_mod=score_mod).item()) - 1


def test_a_changed_closure_is_noticed():
    state = {}

    def by_number(s, b, h, p, j):
        return s + 50.0 * (j == state["key"])

    def by_array_in_a_branch(s, b, h, p, j):
        table = 50 * np.eye(4, dtype=np.float32)[state["key"]]
        return lax.cond(p >= 0, jax.jit(lambda: s + jnp.asarray(table)[j]), lambda: s)

    for score_mod in (by_number, by_array_in_a_branch):
        for state["key"] in (1, 3, 1):
            assert favoured_key(score_mod) == state["key"]


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_modifiers_that_differ_only_in_their_derivative(kind):
    def steepened(factor):
        if kind == "jvp":
            identity = jax.custom_jvp(lambda x: x)
            identity.defjvp(lambda x, t: (x[0], factor * t[0]))
        else:
            identity = jax.custom_vjp(lambda x: x)
            identity.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
        return jax.grad(lambda q: on_xla(q, *SMALL[1:], score_mod=lambda s, *_: identity(s)).sum())(SMALL[0])

    np.testing.assert_allclose(steepened(2.0), 2 * steepened(1.0), rtol=1e-6)


def test_vmap_over_a_captured_array():
    def loss(slopes):
        return (on_xla(*SMALL, score_mod=lambda s, b, h, p, j: s + slopes[h] * (p - j + b)) ** 2).sum()

    slopes, run = normal((3, 4)), jax.jit(jax.value_and_grad(loss))
    for actual, expected in zip(jax.vmap(run)(slopes), zip(*map(run, slopes), strict=True), strict=True):
        np.testing.assert_allclose(actual, np.stack(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("mapping", ["shard_map", "explicit"])
def test_captured_arrays_on_a_mesh(mapping):
    """The gradient of an array that all shards capture is summed over them, once."""
    arrays = compare.inputs(q_len=260, heads=2, kv_heads=1, head_dim=4)
    kind = AxisType.Explicit if mapping == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])

    def attend(slopes, *arrays):
        def score_mod(s, b, h, p, j):
            return jax.nn.relu(s) + jax.nn.softplus(slopes)[h] * (j - p) / 50

        return on_xla(*arrays, score_mod=score_mod, mask_mod=lambda b, h, p, j: j <= p + 3)

    def gradient(fn, *arrays):
        return jax.jit(jax.grad(lambda *xs: (fn(*xs) ** 2).sum()))(normal(2), *arrays)

    expected = gradient(attend, *arrays)
    with jax.set_mesh(mesh):
        split = jax.shard_map(attend, in_specs=(P(), P("x"), P("x"), P("x")), out_specs=P("x"))
        sharded = jax.device_put(arrays, NamedSharding(mesh, P("x")))
        actual = gradient(split if mapping == "shard_map" else attend, *sharded)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.slow
def test_loops_and_branches_that_read_captured_arrays_on_a_mesh():
    """The loops and branches are traced with arrays that all shards share, and run with each shard's own."""
    query = normal((2, 4, 2, 4))
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])

    def attend(w, query):
        def score_mod(s, b, h, p, j):
            s = lax.scan(lambda total, x: (total * s + x, None), 0 * s, w)[0] + jnp.searchsorted(w, p / 4)
            return jnp.logaddexp(lax.cond(p > j, lambda: s * w[0], lambda: s), w[1])

        def mask_mod(b, h, p, j):
            return lax.fori_loop(0, 2, lambda i, total: total + w[i] * j, 0.0) <= p

        return jaxattn.dot_product_attention(query, query, query, score_mod=score_mod, mask_mod=mask_mod)

    def gradient(fn):
        return jax.grad(lambda *xs: (fn(*xs) ** 2).sum())

    w = np.array([0.25, 0.5], np.float32)
    expected = jax.jit(gradient(attend))(*jax.device_put((w, query), jax.devices("cpu")[0]))
    with jax.set_mesh(mesh):
        arrays = jax.device_put((w, query), (P(), P("x")))
        for fn in (attend, jax.shard_map(attend, in_specs=(P(), P("x")), out_specs=P("x"))):
            np.testing.assert_allclose(jax.jit(gradient(fn))(*arrays), expected, rtol=1e-4)
            (choice,) = jaxattn.explain(fn, *arrays, target="sm_90")
            assert choice.implementation != "xla"


@pytest.mark.parametrize(
    ("mask", "advice"),
    [
        (lambda p, j: np.arange(9)[p] > j, "jnp.asarray(table)[i]"),
        (lambda p, j: np.abs(p - j) < 3, "functions of jax.numpy"),
        (lambda p, j: p >= j and j > 0, "&, | and ~ for and, or and not"),
        (lambda p, j: True if p > j else j == 0, "jnp.where for if"),
        (lambda p, j: [True, False][p], "jnp.asarray(items)[i]"),
        (lambda p, j: math.sqrt(p) > j, "not of math"),
    ],
)
@pytest.mark.parametrize("name", ["score_mod", "mask_mod"])
def test_python_on_traced_values_is_explained(name, mask, advice):
    with pytest.raises(TypeError, match=f"^dot_product_attention: {name} ") as raised:
        on_xla(*SMALL, **{name: lambda *scalars: mask(*scalars[-2:])})
    assert advice in str(raised.value)
    assert f"test_modifiers.py:{mask.__code__.co_firstlineno}" in str(raised.value)
