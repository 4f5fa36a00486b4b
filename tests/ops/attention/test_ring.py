"""`ring_attention` equals attention over the whole sequence."""

import collections
import functools
import itertools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxattn
from jaxattn._ops.ring.schedule import Schedule
from jaxattn._transforms import primitive
from tests import support
from tests.support import compare
from tests.support.meshes import AUTO, EXPLICIT, mesh_of, moves_in, place
from tests.support.plain import assert_same, each_way, gradient, inputs, jit, plain, with_gradient
from tests.support.rings import BY_SEQUENCE, check

LAYOUTS = ("contiguous", "zigzag")
needs_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
causal = functools.partial(
    jaxattn.ring_attention, axis_name="x", is_causal=True, precision="highest", return_residual=True
)


def on_mesh(fn, shards=4):
    return jax.shard_map(fn, mesh=mesh_of(AUTO, (shards, 1)), in_specs=BY_SEQUENCE, out_specs=BY_SEQUENCE)


MASKS = {
    "full": {},
    "causal": {"is_causal": True},
    "causal window": {"is_causal": True, "local_window_size": 11},
    "window on both sides": {"local_window_size": (3, 9)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mask", MASKS)
@each_way
def test_masks(implementation, mask, layout):
    arrays = compare.inputs(q_len=40, dtype=support.finest_dtype(implementation))
    check(implementation, layout, 4, *arrays, **MASKS[mask])


@pytest.mark.parametrize("layout", LAYOUTS)
@each_way
def test_every_option(implementation, layout):
    """Some queries have no key, and see only their sink."""
    arrays = compare.inputs(q_len=18, kv_len=30, value_dim=32, dtype=support.finest_dtype(implementation))
    segments = tuple(np.random.default_rng(0).integers(0, 3, (2, length)) for length in (18, 30))
    shared = {"sinks": np.float32([0.5, -1, 2, 0]), "scale": np.float32(0.2)}
    check(implementation, layout, 3, *arrays, segments, shared, is_causal=True, soft_cap=5.0)


def test_float64_under_strict_promotion(x64):
    arrays, shared = compare.inputs(q_len=8, dtype="float64"), {"sinks": np.float64([0.5, -1, 2, 0])}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        check("xla", "zigzag", 2, *arrays, shared=shared, is_causal=True)


def test_queries_with_no_key():
    segments = np.repeat(np.int32([[0, 1, 2, 9]]), 4, 1), np.repeat(np.int32([[2, 0, 1, 0]]), 4, 1)
    check("xla", "contiguous", 4, *compare.inputs(batch=(1,), q_len=16), segments)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ring_of_one(layout):
    args, ring = inputs("xla", q_len=6, kv_len=6), on_mesh(functools.partial(causal, layout=layout), 1)
    assert_same(jit(with_gradient(ring))(*args), jit(with_gradient(plain))(*args))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("implementation", ["cuda", "cuda_sm80"])
def test_shards_of_several_tiles(implementation, layout):
    arrays = compare.inputs(batch=(1,), q_len=2400, head_dim=128, dtype="bfloat16")
    check(implementation, layout, 4, *arrays, is_causal=True)


def test_pmap():
    shards = min(jax.device_count(), 4)
    args = inputs("xla", batch=(), q_len=8, kv_len=8)
    found = jax.pmap(with_gradient(causal), "x")(*(x.reshape(shards, -1, *x.shape[1:]) for x in args))
    whole = jax.tree.map(lambda x: np.asarray(x).reshape(8, *x.shape[2:]), found)
    assert_same(whole, jit(with_gradient(plain))(*args))


@pytest.mark.parametrize("manual", [{"x"}, {"x", "y"}], ids=["heads left Explicit", "heads Manual"])
def test_heads_on_another_axis(manual):
    mesh, args = mesh_of(EXPLICIT), inputs("xla", q_len=8, kv_len=8)
    spec = P(None, "x", "y")

    def attend(*xs):
        local = spec if "y" in manual else BY_SEQUENCE
        ring = jax.shard_map(
            functools.partial(causal, layout="zigzag"), in_specs=local, out_specs=local, axis_names=manual
        )
        results = ring(*(jaxattn.zigzag(x, mesh.shape["x"], 1) for x in xs))
        return tuple(jaxattn.unzigzag(x, mesh.shape["x"], 1) for x in results)

    with jax.set_mesh(mesh):
        found = jit(with_gradient(attend))(*place(mesh, args, [spec] * 3))
    assert_same(found, jit(with_gradient(plain))(*args))


TRANSFORMS = {
    "jvp": lambda f: lambda *xs: jax.jvp(f, xs, xs),
    "keys alone": lambda f: jax.grad(lambda *xs: jnp.cos(f(*xs)[1]).sum(), 1),
    "second order": lambda f: jax.grad(lambda *xs: sum((g**2).sum() for g in gradient(f)(*xs)), (0, 1, 2)),
    "grad of vmap": lambda f: gradient(lambda q, k, v: jax.vmap(f, (0, None, None))(jnp.stack([q, -q]), k, v)),
    "remat": lambda f: gradient(jax.checkpoint(f)),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name):
    args, transform = [x / 2 for x in inputs("xla", q_len=8, kv_len=8)], TRANSFORMS[name]
    assert_same(jit(transform(on_mesh(causal, 2)))(*args), jit(transform(plain))(*args))


@needs_devices
def test_remat_can_save_the_whole_ring():
    def forward_calls(*saved):
        fn = jax.checkpoint(on_mesh(causal), policy=jax.checkpoint_policies.save_only_these_names(*saved))
        return sum(not x.backward for x in jaxattn.explain(gradient(fn), *inputs("xla", q_len=8, kv_len=8)))

    assert 2 * forward_calls("jaxattn_out", "jaxattn_lse") == forward_calls()


@needs_devices
@pytest.mark.parametrize(("layout", "blocks"), [("contiguous", [1, 2, 3, 4]), ("zigzag", [9, 9, 9, 9])])
def test_empty_blocks_are_skipped(monkeypatch, layout, blocks):
    calls, bind = [], primitive.bind

    def counted(call, arrays):
        def count(device, _):
            calls.append((call.mode.value, int(device)))

        jax.debug.callback(count, jax.lax.axis_index("x"), arrays["q_offset"])  # The offset keeps it inside the loop.
        return bind(call, arrays)

    monkeypatch.setattr(primitive, "bind", counted)
    args = inputs("xla", batch=(1,), heads=1, kv_heads=1, q_len=16, kv_len=16)  # No other test traces these shapes.
    jax.block_until_ready(jit(gradient(on_mesh(functools.partial(causal, layout=layout))))(*args))
    jax.effects_barrier()
    counts = collections.Counter(calls)
    assert [[counts[mode, device] for device in range(4)] for mode in ("forward", "backward")] == [blocks] * 2


def loops(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "scan":
            yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from loops(inner)


@needs_devices
def test_exchanges_are_issued_first_and_wait_for_nothing():
    found = list(loops(jax.make_jaxpr(gradient(on_mesh(causal)))(*inputs("xla", q_len=8, kv_len=8)).jaxpr))
    assert len(found) == 2
    for loop, exchanged in zip(found, (2, 4), strict=True):
        body = loop.params["jaxpr"]
        names = [equation.primitive.name for equation in body.eqns]
        sends = [equation for equation in body.eqns[: names.index("cond")] if equation.primitive.name == "ppermute"]
        assert len(sends) == names.count("ppermute") == exchanged
        assert all(x in body.jaxpr.invars for equation in sends for x in equation.invars)


@needs_devices
def test_memory_follows_the_shard():
    def temporary_bytes(shards):
        shapes = [jax.ShapeDtypeStruct((1, 128 * shards, 4, 256), np.float32)] * 3
        compiled = jit(gradient(on_mesh(causal, shards))).lower(*shapes).compile()
        assert set(moves_in(compiled)) == {"collective-permute"}
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(jax.device_count()) < 1.1 * temporary_bytes(3)


sides = st.none() | st.integers(0, 40)


@hypothesis.settings(max_examples=200)
@hypothesis.given(st.integers(1, 6), st.integers(1, 2), st.integers(1, 4), st.integers(1, 4), sides, sides)
def test_schedule_visits_exactly_the_blocks_with_work(shards, chunks, q_chunk, kv_chunk, left, right):
    schedule = Schedule("x", shards, chunks, q_chunk, kv_chunk, (left, right))

    def positions(size):
        whole = np.arange(shards * chunks * size)
        return (jaxattn.zigzag(whole, shards, 0) if chunks == 2 else whole).reshape(shards, chunks, size)

    queries, keys = positions(q_chunk), positions(kv_chunk)
    steps = [step % shards for step in schedule.steps]
    assert len(set(steps)) == len(steps)
    for device, step, q, kv in itertools.product(range(shards), range(shards), range(chunks), range(chunks)):
        ahead = queries[device, q][:, None] - keys[(device - step) % shards, kv]
        has_work = ((ahead <= (99 if left is None else left)) & (-ahead <= (99 if right is None else right))).any()
        offset = schedule.offset(device, step, q, kv)
        runs = step in steps and (q, kv) in schedule.pairs and (schedule.pairs[q, kv] or schedule.is_visible(offset))
        assert (offset, runs) == (ahead[0, 0], has_work)


@pytest.mark.parametrize(
    ("chunks", "window", "steps"),
    [(1, (None, 0), range(8)), (1, (10, 0), range(2)), (1, (11, 1), range(-1, 3)), (2, (5, 0), range(-1, 2))],
)
def test_a_window_shortens_the_ring(chunks, window, steps):
    assert Schedule("x", 8, chunks, 10, 10, window).steps == steps


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_zigzag(kind):
    x = kind(np.arange(24).reshape(2, 12))
    reordered = jaxattn.zigzag(x, 3, -1)
    assert type(reordered) is type(x)
    assert reordered[0].tolist() == [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7]
    np.testing.assert_array_equal(jaxattn.unzigzag(reordered, 3, 1), x)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((4, 0), ValueError, r"zigzag: axis 0 of x must be a multiple of 2 \* shards = 8 long, but is 12"),
        ((0, 0), ValueError, "shards must be at least 1"),
        ((2, 1), ValueError, "axis must be one of the 1 axes"),
        ((2, None), TypeError, "axis must be an int"),
    ],
)
def test_zigzag_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxattn.zigzag(np.arange(12), *arguments)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axis_name": "z"}, ValueError, "axis_name must be an axis of an enclosing shard_map or pmap, but is 'z'"),
        ({"axis_name": ("x", "y")}, TypeError, "axis_name must be the name of one axis"),
        ({"layout": "striped"}, ValueError, "layout must be 'contiguous' or 'zigzag', but is 'striped'"),
        ({"layout": "zigzag"}, ValueError, "with layout='zigzag', a shard's T and S must be even, but they are 5"),
        ({"sinks": np.zeros(3)}, ValueError, "sinks must have shape"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=f"^ring_attention: {message}"):
        jax.make_jaxpr(functools.partial(causal, **options), axis_env=[("x", 2)])(*inputs("xla"))
