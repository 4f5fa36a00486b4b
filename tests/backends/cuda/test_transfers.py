"""The transfers of context parallelism, in the programs that XLA's GPU compiler makes for eight H100s.

The tests need only that compiler's plugin: scripts/test-gpu-compiler.
"""

import functools
import math
import re

import jax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxattn
from tests.support import absent_gpus
from tests.support.meshes import AUTO, each_axis_type

SHARDS, SHARD, BY_SEQUENCE = 8, 16384, P(None, "x")
KEYS_AND_VALUES = 2 * SHARD * 8 * 128
"""The elements in one device's keys and values."""


@pytest.fixture(scope="module")
def compile_on_mesh():
    """Compiles a function of a query, a key and a value, with 32 and 8 heads of 128, and of any further arguments."""

    def compiled(fn, *others, axis_type=AUTO):
        mesh = jax.sharding.Mesh(devices, "x", axis_types=(axis_type,))
        shapes = [*(((1, SHARDS * SHARD, heads, 128), "bfloat16") for heads in (32, 8, 8)), *others]
        arguments = [jax.ShapeDtypeStruct(*x, sharding=jax.NamedSharding(mesh, BY_SEQUENCE)) for x in shapes]
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.jit(fn).trace(*arguments).lower(lowering_platforms=("cuda",)).compile()

    with absent_gpus.h100s(SHARDS) as devices:
        yield compiled


def on_shards(fn):
    return jax.shard_map(fn, in_specs=BY_SEQUENCE, out_specs=BY_SEQUENCE)


def both_passes(fn):
    def run(query, key, value, *others):
        out, pullback = jax.vjp(lambda *xs: fn(*xs, *others), query, key, value)
        return pullback(2 * out)

    return run


def ring(**options):
    options = {"axis_name": "x", "implementation": "cuda", **options}
    return on_shards(lambda q, k, v, ids=None: jaxattn.ring_attention(q, k, v, segment_ids=ids, **options))


def elements(shape):
    return math.prod(map(int, shape.split(",")))


def transfers(compiled):
    """For each transfer round the ring, its elements and whether a kernel runs between its start and its end."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) (.*?)^}", compiled.as_text(), re.S | re.M))

    def runs_kernel(text):
        called = (bodies[name] for name in re.findall(r"%[\w.-]+", text) if name in bodies)
        return 'custom_call_target="jaxattn' in text or any(map(runs_kernel, called))

    found = []
    for body in bodies.values():
        for start in re.finditer(r"(%\S+) = \(*\w+\[([\d,]+)\].* collective-permute(?:-start)?\(", body):
            end = re.search(rf"collective-permute-done\([^%]*{re.escape(start[1])}\)", body)
            found.append((elements(start[2]), end is not None and runs_kernel(body[start.end() : end.start()])))
    return found


# The sizes are in units of one device's keys and values. Gradients on their way take twice the room.
FULL_RING = [1, 1, 1, 3, 2, 1]
RINGS = {
    "full": ({}, FULL_RING),
    "causal": ({"is_causal": True}, FULL_RING),
    "zigzag": ({"is_causal": True, "layout": "zigzag"}, FULL_RING),
    "window": ({"is_causal": True, "local_window_size": 4096}, [1, 1, 1]),
    "zigzag window": ({"is_causal": True, "local_window_size": 4096, "layout": "zigzag"}, [0.5] * 6),
}


@pytest.mark.parametrize("name", RINGS)
def test_a_kernel_hides_every_transfer(compile_on_mesh, name):
    options, sizes = RINGS[name]
    found = transfers(compile_on_mesh(both_passes(ring(**options))))
    assert sorted(found) == sorted((size * KEYS_AND_VALUES, True) for size in sizes)


def test_tangents_travel_with_their_keys(compile_on_mesh):
    found = transfers(compile_on_mesh(lambda *xs: jax.jvp(ring(is_causal=True), xs, xs[:1] + xs[:0:-1])[1]))
    assert found == [(2 * KEYS_AND_VALUES, True)] * 2


def test_options_add_no_transfer(compile_on_mesh):
    def attend(*arrays):
        options = {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0), "key_value_seq_lengths": [100_000]}
        return ring(score_mod=lambda s, b, h, p, j: s + (j - p) / (h + 1), **options)(*arrays)

    found = transfers(compile_on_mesh(both_passes(attend), ((1, SHARDS * SHARD), "int32")))
    assert sorted(found) == sorted((size * KEYS_AND_VALUES, True) for size in FULL_RING)


def test_a_transfer_that_the_kernel_waits_for_is_not_hidden(compile_on_mesh):
    def attend(query, key, value):
        key = lax.ppermute(key, "x", [(i, (i + 1) % SHARDS) for i in range(SHARDS)])
        return jaxattn.dot_product_attention(query, key, value, implementation="cuda")

    assert transfers(compile_on_mesh(on_shards(attend))) == [(KEYS_AND_VALUES / 2, False)]


def test_a_layer_keeps_only_its_operands_and_results(compile_on_mesh):
    """What the backward pass packs and cuts must not be made during the forward pass."""

    def temporary_bytes(count):
        def layers(query, key, value):
            for _ in range(count):
                query = ring(is_causal=True, layout="zigzag")(query, key, value)
                key, value = key + query[:, :, :8], value - query[:, :, :8]
            return query

        return compile_on_mesh(both_passes(layers)).memory_analysis().temp_size_in_bytes

    saved = 2 * (KEYS_AND_VALUES + SHARD * 32 * 128)
    assert temporary_bytes(4) - temporary_bytes(2) < 1.2 * 2 * saved


@each_axis_type
def test_each_pass_gathers_the_keys_and_never_the_queries(compile_on_mesh, axis_type):
    attend = functools.partial(jaxattn.dot_product_attention, is_causal=True, implementation="cuda")
    text = compile_on_mesh(both_passes(attend), axis_type=axis_type).as_text()
    collectives = re.findall(r" (all-gather|all-reduce|reduce-scatter|all-to-all)(?:-start)?\(", text)
    assert sorted(collectives) == ["all-gather"] * 4 + ["reduce-scatter"] * 2
    assert f"{SHARDS * SHARD},32,128]" not in text
