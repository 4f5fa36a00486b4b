"""A modifier's digest is the same in every process, and differs for functions that differ."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxattn._mods import tracing
from tests.support import ROOT

SCALARS = [np.dtype(np.float32)] + [np.dtype(np.int32)] * 4
EDGES = np.arange(9, dtype=np.float32)


def modifier_of(fn, **beside):
    return tracing.trace({"f": (lambda s, b, h, p, j: fn(s, p).astype(np.float32), SCALARS)}, beside)[0]["f"]


def with_slope(slope):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda x, t: (identity(*x), slope(*x) * t[0]))
    return identity


def with_cotangent(factor):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
    return identity


def on_host(fn):
    return lambda s, p: jax.pure_callback(fn, jax.ShapeDtypeStruct((), np.float32), s, vmap_method="expand_dims")


def times(factor):
    return lambda x: factor * x


FUNCTIONS = {
    "relu": lambda s, p: jax.nn.relu(s),
    "maximum": lambda s, p: jnp.maximum(s, 0),
    "softplus": lambda s, p: jax.nn.softplus(s),
    "searchsorted": lambda s, p: jnp.searchsorted(EDGES, s),
    "searchsorted from the right": lambda s, p: jnp.searchsorted(EDGES, s, side="right"),
    "jit in cond": lambda s, p: lax.cond(p > 0, jax.nn.silu, jax.nn.relu, s),
    "scan": lambda s, p: lax.scan(lambda c, x: (c * x, None), s, EDGES)[0],
    "scan in reverse": lambda s, p: lax.scan(lambda c, x: (c * x, None), s, EDGES, reverse=True)[0],
    "policy": lambda s, p: lax.cond(p > 0, jax.checkpoint(jnp.sin, policy=lambda *_, **__: True), jnp.cos, s),
    "random": lambda s, p: jax.random.normal(jax.random.fold_in(jax.random.key(0), p)),
    "scatter": lambda s, p: jnp.zeros(3).at[p].add(s).sum(),
    "callback": on_host(times(2)),
    "callback with another closure": on_host(times(3)),
    "callback with other code": on_host(lambda x: x + 2),
    "cotangent": lambda s, p: with_cotangent(2.0)(s),
    "other cotangent": lambda s, p: with_cotangent(3.0)(s),
    "second derivative": lambda s, p: with_slope(with_slope(times(2.0)))(s),
    "other second derivative": lambda s, p: with_slope(with_slope(times(3.0)))(s),
    # These two have no derivative in reverse mode.
    "slope": lambda s, p: lax.fori_loop(0, p, lambda _, x: with_slope(times(2.0))(x), s),
    "other slope": lambda s, p: lax.fori_loop(0, p, lambda _, x: with_slope(times(3.0))(x), s),
}


def digests():
    found = {name: modifier_of(fn).fingerprint for name, fn in FUNCTIONS.items()}

    def in_shard_map(x):
        found["shard_map"] = modifier_of(lambda s, p: jax.nn.relu(s) + jnp.asarray(EDGES)[p] % 3, x=x).fingerprint
        return x

    names = tuple("abcde")
    mesh = jax.sharding.AbstractMesh((1,) * len(names), names, (jax.sharding.AxisType.Auto,) * len(names))
    jax.eval_shape(jax.shard_map(in_shard_map, mesh=mesh, in_specs=P(names), out_specs=P(names)), np.zeros(2))
    return found


def test_digests_are_the_same_in_another_process_and_all_differ():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONHASHSEED": "1"}
    program = f"import json, {__name__} as tests; print(json.dumps(tests.digests()))"
    command, root = [sys.executable, "-c", program], ROOT
    theirs = json.loads(subprocess.run(command, cwd=root, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert digests() == theirs
    assert len(set(theirs.values())) == len(theirs)


def test_tracing_again_gives_an_equal_modifier():
    for name in ("relu", "searchsorted", "jit in cond", "scan", "random", "cotangent"):
        assert len({modifier_of(FUNCTIONS[name]) for _ in range(2)}) == 1, name


def test_what_a_digest_cannot_tell_apart_is_not_taken_for_the_same():
    def compare(first, second):
        a, b = (modifier_of(lambda s, p, w=w: with_slope(lambda _: w)(s)) for w in (first, second))
        assert a.fingerprint == b.fingerprint
        assert a != b

    jax.eval_shape(compare, 1.0, 2.0)
