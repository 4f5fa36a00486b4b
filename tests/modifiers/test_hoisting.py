"""Work that ignores a modifier's arguments is done once, outside the kernel, and constants stay constants."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.sharding import PartitionSpec as P

from jaxattn._mods import emit, tracing
from tests.modifiers.test_emit import SCALARS
from tests.support.compare import normal

STEPS = 512
WEIGHTS = normal(4)


def traced(fn, **beside):
    modifiers, arrays = tracing.trace({"f": (fn, SCALARS)}, beside)
    return modifiers["f"], list(arrays.values())


def size(jaxpr):
    return sum(1 + sum(map(size, core.jaxprs_in_params(equation.params))) for equation in jaxpr.eqns)


def step(x, w):
    return 0.99 * x + 0.01 * jnp.arctan(w)  # No kernel has arctan.


def by_scan(w):
    return lax.scan(lambda x, _: (step(x, w), None), jnp.ones_like(w), length=STEPS)[0]


def by_while(w):
    return lax.while_loop(lambda c: c[0] < STEPS, lambda c: (c[0] + 1, step(c[1], w)), (0, jnp.ones_like(w)))[1]


@jax.custom_jvp
def steep(s, w):
    return s * by_scan(w)[0]


@steep.defjvp
def steep_jvp(primals, tangents):
    return steep(*primals), 3 * tangents[0] * by_scan(primals[1])[1] + tangents[1].sum() * primals[0]


@jax.custom_vjp
def shifted(position, w):
    return position + by_scan(w)[0]


shifted.defvjp(lambda *xs: (shifted(*xs), None), lambda _, g: (g, g * jnp.arange(4.0)))


def beside_the_score(s, h, w):
    """One loop, of which only a part depends on the score."""
    return s * lax.fori_loop(0, STEPS, lambda _, c: (step(c[0], w), c[1] + s), (jnp.ones_like(w), s))[0][h]


def in_a_loop_of_unknown_length(s, h, w):
    trips = (abs(w[0]) < 99) * STEPS
    return s * lax.fori_loop(0, trips, lambda _, c: (step(c[0], w), c[1] + s), (jnp.ones_like(w), s))[0][h]


def feeding_a_short_loop(s, h, w):
    def body(carry, x):
        gain = jnp.arctan(carry[0] + x)
        return (gain, carry[1] * gain + by_scan(w)[h]), gain * s

    (gain, total), rows = lax.scan(body, (0.5, s), w, reverse=True)
    return total + jnp.arctan(gain) + rows[h]


def in_a_branch_not_taken(s, h, w):
    return lax.cond(w[0] > 99, lambda: (s * jnp.sqrt(by_scan(w) - 99)[h], w[1]), lambda: (s * w[h], by_scan(w)[0]))[0]


FORWARD_ONLY = {"while": lambda s, h, w: s * by_while(w)[h], "fori_loop of unknown length": in_a_loop_of_unknown_length}
CASES = {
    "scan": lambda s, h, w: s * by_scan(w)[h],
    "jit": lambda s, h, w: jax.jit(lambda s: s * by_scan(w)[h])(s),
    "checkpoint": lambda s, h, w: jax.checkpoint(lambda s, w: s * by_scan(w)[h])(s, w),
    "cond": lambda s, h, w: lax.cond(h > 1, lambda: s * by_scan(w)[h], lambda: s + w[h]),
    "cond on an array": in_a_branch_not_taken,
    "custom_jvp": lambda s, h, w: steep(s, w),
    "custom_vjp": lambda s, h, w: s * shifted(h.astype("float32"), w),
    "mixed loop": beside_the_score,
    "short loop": feeding_a_short_loop,
    **FORWARD_ONLY,
}


@pytest.mark.parametrize("name", CASES)
def test_loops_that_ignore_the_arguments_run_once(name):
    sizes = []

    def hoisted(s, h, w):
        modifier, arrays = traced(lambda s, b, h, p, j: CASES[name](s, h, w))
        assert emit.score_mod_code(modifier, 0).text.count("const") < 150
        return tracing.evaluate(modifier, *arrays, s, h, h, h, h)

    def results(fn):
        def run(s, w):
            value = jax.value_and_grad(fn, (0, 2))
            return jax.vmap(fn if name in FORWARD_ONLY else value, (None, 0, None))(s, jnp.arange(4), w)

        program = jax.jit(run).trace(np.float32(0.7), WEIGHTS)
        sizes.append(size(program.jaxpr.jaxpr))
        return jax.tree.leaves(program.lower().compile()(np.float32(0.7), WEIGHTS))

    for found, expected in zip(results(hoisted), results(CASES[name]), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6, equal_nan=False)
    assert sizes[0] < STEPS


def test_loops_are_kept_where_jit_is_disabled():
    with jax.disable_jit():
        program = jax.make_jaxpr(lambda w: traced(lambda s, b, h, p, j: s * by_scan(w)[h])[1])(WEIGHTS)
    assert size(program.jaxpr) < 50


def test_a_long_loop_over_the_score_is_declined_and_not_unrolled():
    modifier, _ = traced(lambda s, *_: lax.fori_loop(0, 10**6, lambda _, x: 0.5 * x + 1, s))
    with pytest.raises(emit.Unsupported, match="a loop of 1000000 steps"):
        emit.score_mod_code(modifier, 0)


def with_constants(s, b, h, p, j):
    tiles = sum(p % n + j // n for n in range(2, 22)) + (jnp.array([p, j]) % 3).sum()
    return s / jnp.sqrt(64) + sum(jnp.log2(tiles + n) for n in range(20)) + lax.cond(True, lambda: p % 5, lambda: j)


def test_python_numbers_are_not_captured():
    assert traced(with_constants)[1] == []

    def in_shard_map(x):
        assert traced(with_constants, x=x)[1] == []
        return x

    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    jax.eval_shape(jax.shard_map(in_shard_map, mesh=mesh, in_specs=P("x"), out_specs=P("x")), np.zeros(2))


def test_what_is_computed_twice_is_captured_once():
    def score_mod(side, s, b, h, p, j):
        return s + sum((p + n) % side for n in range(20))

    assert len(traced(functools.partial(score_mod, jnp.asarray(7)))[1]) <= 2


def test_new_values_in_captured_arrays_compile_nothing():
    def run(value):
        side, table = jax.device_put((np.int32(value), np.full(4, value, np.float32)))

        def score_mod(s, b, h, p, j):
            in_branch = lax.cond(p > j, jax.jit(lambda: table[h]), lambda: s)
            return in_branch + p % side + by_scan(table)[h] + jax.checkpoint(jax.jit(lambda s: s * table[1]))(s)

        return traced(score_mod)

    (first, _), compiled = run(3), []

    def listen(event, *_, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        second, arrays = run(5)
        assert not compiled
        jax.jit(lambda x: x + 1)(1)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert first == second
    assert any((np.asarray(x) == 5).all() for x in arrays)


def test_tracing_makes_no_implicit_transfer():
    slopes, side = jax.device_put((WEIGHTS, np.int32(7)))

    def score_mod(s, b, h, p, j):
        learned = jax.nn.relu(2 * slopes)[h] + steep(s, slopes) + p % side + jnp.arctan(2.0)
        return learned + jnp.asarray(WEIGHTS)[h] + (2.0 ** -jnp.arange(4))[h] + jnp.array([1, 2])[b] + p % 3

    with jax.transfer_guard("disallow"):
        modifier, arrays = traced(score_mod)
    scalars = [dtype.type(1) for dtype in SCALARS]
    np.testing.assert_allclose(tracing.evaluate(modifier, *arrays, *scalars), score_mod(*scalars), rtol=1e-5)
