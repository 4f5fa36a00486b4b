"""The prefill forms of MLA under JAX's transformations, and their errors."""

import functools

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxattn
from tests.support import compare_mla

SCALE = 0.07


@pytest.fixture(params=["dense", "sparse"])
def arrays(request):
    """The arguments of `mla_attention` or of `sparse_mla_attention`. Two KV heads share the rotary key."""
    is_sparse = request.param == "sparse"
    made = compare_mla.inputs(latent=is_sparse, dtype="bfloat16", q_len=6, heads=4, kv_heads=2, head_dim=128)
    return made | ({"indices": compare_mla.lists(made, 5, margin=1)} if is_sparse else {})


def attend(arrays, **options):
    op = jaxattn.sparse_mla_attention if "indices" in arrays else jaxattn.mla_attention
    return op(**arrays, **{"scale": SCALE} | options)


def check(implementation, arrays, transform, given=None):
    """`transform` must leave the function from arrays to the output as it is."""
    floats = {name: x for name, x in (given or arrays).items() if name != "indices" and x is not None}
    cotangent = compare_mla.cotangents_for(arrays)["out"]
    fn = transform(functools.partial(attend, implementation=implementation))

    @jax.jit
    def run(floats):
        out, pullback = jax.vjp(lambda moving: fn((given or arrays) | moving), floats)
        return out, pullback(jnp.zeros_like(out) + cotangent)[0]

    out, gradients = run(floats)
    expected = compare_mla.Expected(**arrays, scale=SCALE, implementation=implementation)
    expected.check_results(out=out)
    expected.check_gradients(gradients, {"out": cotangent})


def devices(count):
    return jax.devices()[:count] if jax.device_count() >= count else pytest.skip(f"needs {count} devices")


def test_vmap_over_the_queries_alone(implementation, arrays):
    """The gradients of the keys are sums over the mapped axis."""

    def by_query_head(fn):
        def mapped(xs):
            queries = {name: xs[name].reshape(2, 6, 2, 2, -1) for name in ("query", "query_pe")}
            return jax.vmap(lambda own: fn(xs | own), 3, 3)(queries).reshape(2, 6, 4, -1)

        return mapped

    check(implementation, arrays, by_query_head)


@pytest.mark.filterwarnings("ignore:The jitted function .* includes a pmap")
def test_pmap(implementation, arrays):
    check(implementation, arrays, functools.partial(jax.pmap, devices=devices(2)))


def specs_by_head(arrays):
    by_head = PartitionSpec(None, None, "x")
    return {name: None if x is None else PartitionSpec() if name == "key_pe" else by_head for name, x in arrays.items()}


def test_shard_map_over_heads(implementation, arrays):
    mesh, specs = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=devices(2)), specs_by_head(arrays)
    check(
        implementation, arrays, functools.partial(jax.shard_map, mesh=mesh, in_specs=(specs,), out_specs=specs["key"])
    )


@pytest.mark.parametrize(
    ("implementation", "axis_type", "count"),
    [("xla", AxisType.Explicit, 2), ("cuda", AxisType.Explicit, 4), ("cuda", AxisType.Auto, 2)],
    indirect=["implementation"],
)
def test_a_mesh_over_heads(implementation, arrays, axis_type, count):
    """Four devices cut each GQA group in two, and all hold the keys."""
    mesh, specs = jax.make_mesh((count,), ("x",), (axis_type,), devices=devices(count)), specs_by_head(arrays)
    if count == 4:
        specs = {name: PartitionSpec() if x and "query" not in name else x for name, x in specs.items()}
    placed = jax.tree.map(lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec)), arrays, specs)
    with jax.set_mesh(mesh):
        check(implementation, arrays, lambda fn: fn, placed)


def test_forward_mode_and_second_derivatives(arrays, x64):
    names = ("query_pe", "key")
    small = {name: x if x is None or name == "indices" else x[..., :3].astype(np.float64) for name, x in arrays.items()}

    @jax.jit
    def fn(*moving):
        return attend(small | dict(zip(names, moving, strict=True)), scale=0.5, implementation="xla")

    moving = [small[name] for name in names]
    jax.test_util.check_grads(fn, moving, order=1, modes=["fwd"])
    jax.test_util.check_grads(jax.jit(jax.grad(lambda *xs: (fn(*xs) ** 2).sum())), moving, order=1, modes=["rev"])


def zeros(*shape, dtype="bfloat16"):
    return np.zeros(shape, jnp.dtype(dtype))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scale": None}, TypeError, "scale must be a number, because no default fits"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        (
            {"query_pe": zeros(2, 6, 4, 64, dtype="float32")},
            TypeError,
            "query_pe must have the query's dtype, bfloat16",
        ),
        ({"key_pe": None}, TypeError, "key_pe must be an array of numbers"),
        ({"query_pe": zeros(2, 6, 2, 64)}, ValueError, r"query_pe must have shape .* \(2, 6, 4\), but has"),
        ({"key_pe": zeros(2, 6, 64)}, ValueError, r"key_pe must have shape .* \(2, 6, 2, 64\) or \(2, 6, 1, 64\), but"),
        ({"key_pe": zeros(2, 6, 1, 32)}, ValueError, "key_pe must have shape"),
        ({"key_pe": zeros(2, 6, 4, 64)}, ValueError, "key_pe must have shape"),
        ({"key": zeros(2, 6, 2, 64)}, ValueError, "key must have the query's head dim, 128, but has 64"),
        ({"is_causal": "yes"}, TypeError, "is_causal must be True or False"),
        ({"q_offset": "start"}, ValueError, "q_offset must be an int"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be None or one of"),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else "",
)
def test_bad_arguments(arrays, change, error, message):
    op = "sparse_mla_attention" if "indices" in arrays else "mla_attention"
    with pytest.raises(error, match=f"^{op}: {message}"):
        attend(arrays, **change) if change.keys().isdisjoint(arrays) else attend(arrays | change)


@pytest.mark.parametrize("arrays", ["sparse"], indirect=True)
def test_bad_indices(arrays):
    with pytest.raises(TypeError, match="indices must have an integer dtype, but is float32"):
        attend(arrays | {"indices": zeros(2, 6, 2, 5, dtype="float32")})
    for shape in [(2, 6, 5), (2, 6, 1, 5), (2, 6, 4, 5), ()]:
        with pytest.raises(ValueError, match=r"indices must have shape \[B, T, G, topk\] with .* = \(2, 6, 2\)"):
            attend(arrays | {"indices": zeros(*shape, dtype="int32")})


@pytest.mark.parametrize("arrays", ["dense"], indirect=True)
def test_an_unknown_option_and_no_value(arrays):
    with pytest.raises(TypeError, match=r"mla_attention: 'softcap' is no option; they are bias, mask, .*soft_cap"):
        attend(arrays, softcap=3.0)
    with pytest.raises(TypeError, match="value must be an array of numbers, but is None"):
        attend(arrays | {"value": None})


def test_a_named_kernel_says_what_stands_in_its_way(arrays):
    too_large = arrays | {name: zeros(2, 6, heads, 2000) for name, heads in (("query", 4), ("key", 2))}
    with pytest.raises(ValueError, match=r"mla_attention: implementation='cuda' cannot run this call: .*not 20[06]"):
        jaxattn.explain(lambda: attend(too_large, implementation="cuda"), target="sm_90")
