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
from jaxattn._ops.ring import parcels
from jaxattn._ops.ring.schedule import Schedule
from jaxattn._transforms import primitive
from tests import support
from tests.support import compare
from tests.support.meshes import AUTO, EXPLICIT, mesh_of, moves_in, place, run_sharded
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


def with_positions(attend, query, key, value, sinks, table, gates, documents, lengths, seed):
    """A call in which all that can depend on a position does."""
    return attend(
        query,
        key,
        value,
        score_mod=lambda s, b, h, p, j: s * gates[b, j] + table[h, jnp.clip(p - j, -3, 4) + 3],
        mask_mod=lambda b, h, p, j: (documents[p] == documents[j]) | (j < 2),
        dropout_rate=0.25,
        dropout_rng=seed,
        query_seq_lengths=lengths[0],
        key_value_seq_lengths=lengths[1],
        sinks=sinks,
        precision="highest",
        return_residual=True,
    )


def assert_like_one_call(transform, implementation, layout, mesh):
    """Compares `with_positions` on a ring and on the whole sequence. The padding holds NaN."""
    shards, rng = mesh.size, np.random.default_rng(1)
    query, key, value = inputs(implementation, q_len=24, kv_len=24)
    query[0, 17:], key[1, 10:], value[1, 10:] = np.nan, np.nan, np.nan
    floats = [rng.uniform(0.5, 1, shape).astype(np.float32) for shape in ((4,), (4, 8), (2, 24))]
    integers = np.arange(24) // 9, np.int32([[17, 99], [24, 10]]), np.uint32([1, 2])
    ring = functools.partial(jaxattn.ring_attention, axis_name="x", layout=layout, implementation=implementation)
    specs = {"in_specs": (*[BY_SEQUENCE] * 3, *[P()] * 6), "out_specs": BY_SEQUENCE}

    def reordered(reorder, arrays):
        return tuple(reorder(x, shards, 1) if layout == "zigzag" else x for x in arrays)

    def on_ring(*args):
        attend = jax.shard_map(functools.partial(with_positions, ring), mesh=mesh, **specs)
        return reordered(jaxattn.unzigzag, attend(*reordered(jaxattn.zigzag, args[:3]), *args[3:]))

    whole = functools.partial(with_positions, functools.partial(jaxattn.dot_product_attention, implementation="xla"))
    args = (query, key, value, *floats, *integers)
    assert_same(jit(transform(on_ring))(*args), jit(transform(whole))(*args))


@pytest.mark.parametrize(("layout", "shards"), [("contiguous", 3), ("zigzag", 2)])
@each_way
@pytest.mark.slow
def test_positions_are_those_of_the_whole_sequence(implementation, layout, shards):
    assert_like_one_call(with_gradient, implementation, layout, mesh_of(AUTO, (shards, 1)))


@pytest.mark.slow
@each_way
def test_positions_in_forward_mode(implementation):
    """The tangents of captured arrays have no kernel, so on the kernels only the others move."""
    count = 6 if implementation == "xla" else 4

    def transform(f):
        return lambda *xs: jax.jvp(lambda *floats: f(*floats, *xs[count:]), xs[:count], xs[:count])

    assert_like_one_call(transform, implementation, "contiguous", mesh_of(AUTO, (2, 1)))


@pytest.mark.sampled
@pytest.mark.parametrize("axes", [("x", "y"), ("y", "x"), ("y",)], ids="".join)
def test_several_axes(axes):
    """The axes differ in size, so that a ring in the mesh's order cannot pass for one in the given order."""
    args, spec = inputs("xla", q_len=12, kv_len=12), P(None, axes)
    attend = functools.partial(causal, axis_name=axes)
    ring = jax.shard_map(attend, mesh=mesh_of(AUTO, (2, 3)), in_specs=spec, out_specs=spec)
    assert_same(jit(with_gradient(ring))(*args), jit(with_gradient(plain))(*args))


@pytest.mark.slow
def test_long_legs_both_ways():
    """Shards of 3 queries also leave one of the 4 parts of a device's own block empty."""
    check("xla", "contiguous", 8, *compare.inputs(batch=(1,), q_len=24, dtype="bfloat16"), local_window_size=(8, 5))


@pytest.mark.parametrize("name", ["query_seq_lengths", "key_value_seq_lengths"])
@pytest.mark.sampled
def test_lengths_alone_follow_the_zigzag(name, x64):
    check("xla", "zigzag", 2, *compare.inputs(q_len=8, dtype="float64"), **{name: np.int32([3, 7])})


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


@pytest.mark.slow
def test_keys_and_values_that_are_sharded_differently():
    mesh, args = mesh_of(EXPLICIT), inputs("xla", q_len=8, kv_len=8)
    specs = P(None, "x", "y"), P(None, "x", "y"), P(None, "x", None, "y")
    ring = jax.shard_map(causal, in_specs=BY_SEQUENCE, out_specs=BY_SEQUENCE, axis_names={"x"})
    assert_same(run_sharded(gradient(ring), mesh, args, specs)[0], jit(gradient(plain))(*args))


TRANSFORMS = {
    "jvp": lambda f: lambda *xs: jax.jvp(f, xs, xs),
    "jvp of values alone": lambda f: lambda q, k, v: jax.jvp(lambda v: f(q, k, v)[0], (v,), (k,)),
    "grad of jvp": lambda f: gradient(lambda *xs: jax.jvp(f, xs, xs)[1]),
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


def test_explain_lists_the_tangent():
    args = inputs("cuda", q_len=8, kv_len=8)
    choices = jaxattn.explain(TRANSFORMS["jvp"](on_mesh(causal)), *args, target="sm_90")
    assert [x.kernel for x in choices if x.tangent] == ["jaxattn_attention_sm90_tangent"]


@needs_devices
def test_remat_can_save_the_whole_ring():
    def forward_calls(*saved):
        fn = jax.checkpoint(on_mesh(causal), policy=jax.checkpoint_policies.save_only_these_names(*saved))
        return sum(not x.backward for x in jaxattn.explain(gradient(fn), *inputs("xla", q_len=8, kv_len=8)))

    assert 2 * forward_calls("jaxattn_out", "jaxattn_lse") == forward_calls()


@needs_devices
@pytest.mark.parametrize(("layout", "scores"), [("contiguous", [16, 32, 48, 64]), ("zigzag", [36, 36, 36, 36])])
def test_empty_blocks_are_skipped(monkeypatch, layout, scores):
    calls, bind = [], primitive.bind

    def counted(call, arrays):
        size = arrays["query"].shape[-3] * arrays["key"].shape[-3]

        def count(device, _):
            calls.append((call.mode.value, int(device), size))

        jax.debug.callback(count, jax.lax.axis_index("x"), arrays["q_offset"])  # The offset keeps it inside the loop.
        return bind(call, arrays)

    monkeypatch.setattr(primitive, "bind", counted)
    args = inputs("xla", batch=(1,), heads=1, kv_heads=1, q_len=16, kv_len=16)  # No other test traces these shapes.
    jax.block_until_ready(jit(gradient(on_mesh(functools.partial(causal, layout=layout))))(*args))
    jax.effects_barrier()
    counts = collections.Counter()
    for mode, device, size in calls:
        counts[mode, device] += size
    assert [[counts[mode, device] for device in range(4)] for mode in ("forward", "backward")] == [scores] * 2


@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", 16), ("float16", 22), ("float32", 24)])
def test_a_sum_travels_with_twice_the_bits(dtype, bits):
    total = np.random.default_rng(0).uniform(1, 100, (64,)).astype(np.float32)
    total[:2] = np.inf, -np.inf
    sent = jax.jit(lambda x: jnp.concatenate(parcels.to_terms(x, jnp.dtype(dtype))))(total)
    assert (sent.dtype, sent.nbytes) == (dtype, total.nbytes)
    np.testing.assert_allclose(parcels.from_terms(sent), total, rtol=2.0**-bits)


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
    schedule = Schedule(("x",), shards, chunks, q_chunk, kv_chunk, (left, right))

    def positions(size):
        whole = np.arange(shards * chunks * size)
        return (jaxattn.zigzag(whole, shards, 0) if chunks == 2 else whole).reshape(shards, chunks, size)

    queries, keys = positions(q_chunk), positions(kv_chunk)
    pairs = {step % shards: schedule.pairs(leg) for leg in (range(1), *schedule.legs) for step in leg}
    assert len(pairs) == 1 + sum(map(len, schedule.legs))
    for device, step, q, kv in itertools.product(range(shards), range(shards), range(chunks), range(chunks)):
        ahead = queries[device, q][:, None] - keys[(device - step) % shards, kv]
        has_work = ((ahead <= (99 if left is None else left)) & (-ahead <= (99 if right is None else right))).any()
        starts = schedule.starts(device, step, q, kv)
        assert starts == (queries[device, q, 0], keys[(device - step) % shards, kv, 0])
        assert has_work == ((q, kv) in pairs.get(step, ()) and (pairs[step][q, kv] or schedule.is_visible(*starts)))


@pytest.mark.parametrize(
    ("chunks", "window", "legs"),
    [(1, (None, 0), [[*range(1, 8)]]), (1, (10, 0), [[1]]), (1, (11, 1), [[1, 2], [-1]]), (2, (5, 0), [[1], [-1]])],
)
def test_a_window_shortens_the_ring(chunks, window, legs):
    assert [list(leg) for leg in Schedule(("x",), 8, chunks, 10, 10, window).legs] == legs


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
        ({"axis_name": ["x"]}, TypeError, "axis_name must be the name of an axis or a tuple of names"),
        ({"axis_name": ("x", "x")}, ValueError, "axis_name must name at least one axis, and none twice"),
        ({"axis_name": ()}, ValueError, "axis_name must name at least one axis"),
        ({"axis_name": ("x", "y")}, ValueError, "the axes in axis_name must belong to the mesh of one shard_map"),
        ({"dropout_rate": 0.5}, ValueError, "dropout_rng must be one PRNG key"),
        ({"mask_mod": lambda p, j: p >= j}, TypeError, "mask_mod must be a function of"),
        ({"query_seq_lengths": [1, 2, 3]}, ValueError, "query_seq_lengths must broadcast to the batch shape"),
        ({"layout": "striped"}, ValueError, "layout must be 'contiguous' or 'zigzag', but is 'striped'"),
        ({"layout": "zigzag"}, ValueError, "with layout='zigzag', a shard's T and S must be even, but they are 5"),
        ({"sinks": np.zeros(3)}, ValueError, "sinks must have shape"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=f"^ring_attention: {message}"):
        jax.make_jaxpr(functools.partial(causal, **options), axis_env=[("x", 2), ("y", 2)])(*inputs("xla"))
