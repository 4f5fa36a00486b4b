"""The decoding ops under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn
from tests import support
from tests.support import compare, decoding

LENGTHS = np.array([[300, 5], [0, 170]], np.int32)


def devices_for(implementation):
    """Two devices, or the one GPU if a kernel needs it."""
    return jax.devices()[:2] if implementation != "xla" else jax.devices("cpu")[:2]


def paged(batch):
    query, key, value = compare.inputs(batch=(batch,), q_len=1, kv_len=304, heads=8, kv_heads=4, dtype="bfloat16")
    pools, table = decoding.stored([key, value], [304] * batch, 16)
    return query, key, value, pools, table


@pytest.mark.parametrize(
    "mapped", [("query",), ("lengths",), ("key_cache", "value_cache"), ("page_table", "query", "sinks")], ids=str
)
def test_vmap_is_a_loop(implementation, mapped):
    query, _, _, pools, table = paged(2)
    given = {"query": query, "key_cache": pools[0], "value_cache": pools[1], "lengths": LENGTHS[0], "page_table": table}
    given["sinks"] = np.arange(8, dtype=np.float32)
    others = {name: x[::-1] if name != "key_cache" and name != "value_cache" else -x for name, x in given.items()}
    stacked = {name: np.stack([given[name], others[name]]) for name in mapped}

    def run(arrays):
        return jaxattn.decode_attention(**given | arrays, implementation=implementation, return_residual=True)

    outs, lses = jax.jit(jax.vmap(run))(stacked)
    for i in range(2):
        x = given | {name: x[i] for name, x in stacked.items()}
        key, value = (x[name][x["page_table"]].reshape(2, 304, 4, 64) for name in ("key_cache", "value_cache"))
        answer = decoding.expected(implementation, x["query"], key, value, x["lengths"], sinks=x["sinks"])
        answer.check_results(out=outs[i], lse=lses[i])


def test_vmap_of_latent_decoding(implementation):
    latent = decoding.Latent([100, 7], heads=3, latent_dim=40, rotary_dim=10)
    *arrays, lengths = latent.arrays

    def run(shorter):
        options = {**latent.options, "implementation": implementation}
        parts = jaxattn.mla_decode_partials(*arrays, lengths - shorter, num_splits=2, **options)
        return jaxattn.mla_decode(*arrays, lengths - shorter, **options), jaxattn.merge_attention(*parts)[0]

    whole, merged = jax.jit(jax.vmap(run))(np.array([0, 7]))
    for i, shorter in enumerate((0, 7)):
        latent.lengths = lengths - shorter
        for out in (whole[i], merged[i].astype(jnp.bfloat16)):
            latent.expected(implementation).check_results(out=out)


def test_pmap(implementation):
    devices = devices_for(implementation)
    query, key, value, pools, table = paged(2)
    run = functools.partial(jaxattn.decode_attention, query, *pools, page_table=table, implementation=implementation)
    outs = jax.pmap(run, devices=devices)(LENGTHS[: len(devices)])
    for out, lengths in zip(np.asarray(outs), LENGTHS, strict=False):
        decoding.expected(implementation, query, key, value, lengths).check_results(out=out)


@pytest.mark.parametrize("how", ["shard_map", "explicit"])
@pytest.mark.parametrize("split", ["batch", "heads"])
def test_sharding_gathers_nothing(implementation, how, split):
    devices = devices_for(implementation)
    mesh = jax.sharding.Mesh(devices, "x", axis_types=AxisType.Explicit)
    query, key, value, pools, table = paged(4)
    by_sequence, by_head = (P("x"), P()) if split == "batch" else (P(), P(None, None, "x"))
    specs = (by_sequence if split == "batch" else by_head, by_head, by_head, by_sequence, by_sequence)

    def run(query, keys, values, lengths, table):
        return jaxattn.decode_attention(query, keys, values, lengths, page_table=table, implementation=implementation)

    run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=specs[0]) if how == "shard_map" else run
    args = jax.device_put((query, *pools, LENGTHS.ravel(), table), tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        compiled = jax.jit(run).lower(*args).compile()
        out = np.asarray(compiled(*args))
    assert "all-gather" not in compiled.as_text()
    decoding.expected(implementation, query, key, value, LENGTHS.ravel()).check_results(out=out)


def test_gradients_reach_the_tokens_in_use():
    query, key, value = compare.inputs(q_len=2, kv_len=300)
    lengths = np.array([290, 17])
    caches, _ = decoding.stored([key, value], lengths)
    arguments = {"query": query, "key_cache": caches[0], "value_cache": caches[1], "lengths": lengths}
    cotangents = compare.cotangents_for(query, key, value, "out", "lse")

    def run(**arrays):
        return dict(zip(cotangents, jaxattn.decode_attention(**arrays, return_residual=True), strict=True))

    _, gradients = compare.differentiated(run, arguments)(arguments, cotangents)
    gradients = {name.removesuffix("_cache"): x for name, x in gradients.items()}
    decoding.expected("xla", query, key, value, lengths).check_gradients(gradients, cotangents)


def test_forward_mode_agrees_with_reverse_mode():
    latent = decoding.Latent([20, 7], page_size=4, heads=3, latent_dim=8, rotary_dim=4, dtype="float32")
    *floats, lengths = latent.arrays
    tangents = [compare.normal(x.shape, seed=i) for i, x in enumerate(floats)]

    def loss(*xs):
        return jnp.sin(jaxattn.mla_decode(*xs, lengths, **latent.options, precision="highest")).sum()

    forward = jax.jit(lambda: jax.jvp(loss, floats, tangents)[1])()
    gradients = jax.jit(jax.grad(loss, (0, 1, 2, 3)))(*floats)
    np.testing.assert_allclose(
        forward, sum(np.sum(np.asarray(g) * t) for g, t in zip(gradients, tangents, strict=True)), 1e-4
    )


def test_only_the_backward_pass_leaves_the_kernel():
    query, key, value = compare.inputs(q_len=1, kv_len=9)
    target = None if support.has_gpu() else "sm_90"

    def gradient(implementation):
        return jax.value_and_grad(
            lambda q: jaxattn.decode_attention(q, key, value, implementation=implementation).sum()
        )

    choices = jaxattn.explain(gradient(None), query, target=target)
    assert [(choice.backward, choice.implementation) for choice in choices] == [(False, "cuda_sm80"), (True, "xla")]
    with pytest.raises(ValueError, match="the derivatives of decode_attention have no kernel"):
        jaxattn.explain(gradient("cuda"), query, target=target)
