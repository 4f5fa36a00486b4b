"""`sparse_mla_attention`'s results and gradients on every implementation."""

import functools
from unittest import mock

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxattn
from jaxattn._backends.xla import sparse_mla as fallback
from tests import simulator, support
from tests.support import compare, compare_mla
from tests.support.compare_mla import check, lists


def absorbed(dtype="bfloat16", **sizes):
    """Inputs with the smallest head dim that the Hopper kernels take. Up to 16 heads per list share one kernel."""
    usual = {"q_len": 5, "kv_len": 90, "heads": 3, "kv_heads": 1, "head_dim": 128}
    return compare_mla.inputs(latent=True, dtype=dtype, **usual | sizes)


def test_absorbed(implementation, dtype):
    """The lists span several blocks, with indices that repeat, lie out of range and lie above the diagonal."""
    arrays = absorbed(dtype, q_len=3, kv_len=200, heads=70)
    check(implementation, arrays, indices=lists(arrays, 333, margin=20), q_offset=150)


def test_the_head_dims_of_deepseek(implementation):
    arrays = absorbed(batch=(1,), q_len=2, heads=64, head_dim=512)
    check(implementation, arrays, indices=lists(arrays, 140), is_causal=False)


@pytest.mark.parametrize(("dtype_name", "precision"), [("float16", None), ("float32", None), ("float32", "highest")])
def test_a_separate_value_odd_head_dims_and_a_rotary_key_for_each_head(implementation, dtype_name, precision):
    if implementation == "cuda" and not support.has_gpu():
        pytest.skip("it takes the portable kernels")
    sizes = {"q_len": 3, "kv_len": 50, "heads": 40, "head_dim": 75, "value_dim": 41, "rotary_dim": 9}
    arrays = compare_mla.inputs(shared=False, dtype=dtype_name, **sizes)
    check(implementation, arrays, indices=lists(arrays, 150, margin=3), q_offset="end", precision=precision)


@pytest.mark.parametrize("shared", [True, False])
def test_several_key_heads_and_an_offset_for_each_sequence(implementation, shared):
    arrays = absorbed(heads=6, kv_heads=2, shared=shared)
    check(implementation, arrays, indices=lists(arrays, 70), q_offset=np.array([-2, 60]))


def test_a_ramp(implementation):
    query, _, value = compare.ramp(4, 10, "bfloat16", head_dim=128)
    far = np.iinfo(np.int32)
    indices = np.array([[3, 3, 0, 7], [7, 8, -1, 10], [far.max, far.min, -10, 9], [9, 9, 9, 9]])[None, :, None]
    operands = query, query[..., :64], value, value[..., :64], None, indices
    options = {"scale": 1.0, "q_offset": 6, "return_residual": True, "implementation": implementation}
    out, lse = jaxattn.sparse_mla_attention(*operands, **options)
    compare.assert_rounds_to(out[0, :, 0], np.array([3, 8, 0, 10])[:, None])
    compare.assert_within(lse[0, :, 0], [np.log(3), 0, -np.inf, np.log(4)], 1e-6)


def test_a_causal_call_with_more_keys_than_queries_needs_an_offset(implementation):
    query, _, value = compare.ramp(1, 8, "bfloat16", head_dim=128)
    operands = query, query[..., :64], value, value[..., :64], None, np.array([[[[3, 5, 7]]]])
    attend = functools.partial(jaxattn.sparse_mla_attention, *operands, scale=1.0, implementation=implementation)
    with pytest.raises(ValueError, match=r"^sparse_mla_attention: .* needs q_offset= when T = 1 and S = 8 .*'end'"):
        attend()
    for options, mean in [
        ({"q_offset": "end"}, 6),
        ({"q_offset": 5}, 5),
        ({"q_offset": 0}, 0),
        ({"is_causal": False}, 6),
    ]:
        compare.assert_rounds_to(attend(**options), mean)


def test_nan_in_keys_that_nobody_picks_and_in_queries_that_pick_none(implementation):
    arrays = absorbed()
    indices = lists(arrays, 70, margin=4) | 1
    indices[0, 1], indices[1, 4] = -1, 90
    spoiled = {name: np.array(x) for name, x in (arrays | compare_mla.cotangents_for(arrays)).items() if x is not None}
    for name in ("key", "key_pe"):
        spoiled[name][:, ::2] = spoiled[name][:, 65:] = np.nan  # The last are picked, but lie above the diagonal.
    for name in ("query", "query_pe", "out", "lse"):
        spoiled[name][0, 1] = spoiled[name][1, 4] = np.nan
    results, gradients = check(implementation, arrays, indices=indices, q_offset=60, spoiled=spoiled)
    assert np.isneginf(results["lse"][0, 1]).all()
    assert not results["out"][0, 1].any()
    assert not gradients["key"][:, ::2].any()


def test_scores_far_from_zero(implementation):
    """The zeros that fill a list's last block would outweigh all of its keys, or vanish beside them."""
    arrays = absorbed()
    arrays["query_pe"][..., 0], arrays["key_pe"][..., 0] = [30, -30, 0], 64
    check(implementation, arrays, indices=lists(arrays, 70), is_causal=False)


@pytest.mark.parametrize("scale", [0.0, np.array(0.0, np.float32), np.array(-0.1, np.float32)], ids=repr)
def test_any_scale_traced_too(implementation, scale):
    arrays = absorbed()
    indices = lists(arrays, 70)
    indices[0, 0] = -1
    spoiled = {"query": arrays["query"].copy()}
    spoiled["query"][0, 0] = np.nan
    _, gradients = check(implementation, arrays, indices=indices, scale=scale, is_causal=False, spoiled=spoiled)
    assert ("scale" in gradients) == isinstance(scale, np.ndarray)


@pytest.mark.parametrize("empty", ["batch", "q_len", "kv_len", "heads", "topk"])
def test_an_empty_axis(implementation, empty):
    arrays = absorbed(**{"batch": {"batch": (0,)}, "topk": {}}.get(empty, {empty: 0}))
    arguments = {**arrays, "indices": lists(arrays, 0 if empty == "topk" else 4, margin=1)}
    arguments |= {"scale": 1.0, "q_offset": 0}
    results, gradients = compare_mla.run(implementation, arguments, compare_mla.cotangents_for(arrays))
    assert results["out"].shape == arrays["query"].shape
    assert np.isneginf(results["lse"]).all()
    assert not any(x.any() for x in [results["out"], *gradients.values()])


def test_no_rotary_columns(implementation):
    arrays = absorbed(rotary_dim=0, head_dim=16)
    check(implementation, arrays, indices=lists(arrays, 20), is_causal=False)


@pytest.mark.parametrize("index_dtype", ["int8", "uint32", "int64", "uint64"])
def test_indices_of_any_dtype_do_not_wrap_around(index_dtype, x64):
    query, _, value = compare.ramp(1, 4, "float32", head_dim=2)
    wraps = {"int8": -127, "uint32": 2**32 - 1}.get(index_dtype, 2**32 + 1)
    indices = np.array([[[[3, wraps]]]], index_dtype)
    for given in (indices, jnp.asarray(indices)):
        out = jaxattn.sparse_mla_attention(query, query, value, value, None, given, scale=1.0, is_causal=False)
        compare.assert_rounds_to(out, 4)


def test_float64(x64):
    arrays = absorbed("float64", head_dim=8, rotary_dim=4)
    check("xla", arrays, indices=lists(arrays, 20, margin=2), q_offset=40)


@hypothesis.settings(max_examples=4)
@hypothesis.given(
    sizes=st.fixed_dictionaries(
        {
            "batch": st.sampled_from([(), (1,), (3,), (2, 2)]),
            "q_len": st.integers(1, 6),
            "kv_len": st.integers(1, 150),
            "kv_heads": st.integers(1, 2),
            "shared": st.booleans(),
            "seed": st.integers(0, 1000),
        }
    ),
    group=st.integers(1, 16),
    topk=st.integers(1, 200),
    is_causal=st.booleans(),
    q_offset=st.integers(-3, 150),
)
def test_random_calls(implementation, sizes, group, topk, is_causal, q_offset):
    arrays = absorbed(heads=group * sizes["kv_heads"], **sizes)
    indices = lists(arrays, topk, margin=5, seed=sizes["seed"])
    check(implementation, arrays, indices=indices, is_causal=is_causal, q_offset=q_offset)


def test_the_fallback_in_blocks_that_overlap():
    arrays = absorbed("float32", q_len=37)
    with mock.patch.object(fallback, "_BLOCK_ELEMENTS", 2 * 11 * 195 * 8):
        check("xla", arrays, indices=lists(arrays, 11, margin=2), q_offset=30)


def test_the_fallback_does_not_gather_everything_at_once():
    def loss(*operands):
        return jaxattn.sparse_mla_attention(*operands[:4], None, operands[4], scale=1.0, implementation="xla").sum()

    shapes = [(1, 4096, 2, 512), (1, 4096, 2, 64), (1, 4096, 1, 512), (1, 4096, 1, 64)]
    args = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    compiled = (
        jax.jit(jax.grad(loss, range(4))).lower(*args, jax.ShapeDtypeStruct((1, 4096, 1, 2048), "int32")).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 2048 * 576 * 4 / 32


@pytest.mark.skipif(not simulator.available() or support.has_gpu(), reason="needs the simulator")
def test_a_gpu_with_little_shared_memory_and_no_wide_atomics():
    arrays = absorbed(batch=(1,), q_len=2, heads=40, head_dim=64, rotary_dim=16)
    with simulator.installed(arch=86):
        check("cuda", arrays, indices=lists(arrays, 140), is_causal=False)


def test_the_hopper_kernels_take_the_absorbed_form_and_the_portable_ones_the_rest():
    def chosen(target="sm_90", scale=0.1, **sizes):
        arrays = compare_mla.inputs(**{"latent": True, "dtype": "bfloat16", "head_dim": 512} | sizes)
        call = functools.partial(jaxattn.sparse_mla_attention, **arrays, indices=lists(arrays, 4), scale=scale)
        choices = jaxattn.explain(jax.grad(lambda x: call(query=x).sum()), arrays["query"], target=target)
        return [choice.implementation for choice in choices]

    assert chosen() == chosen(head_dim=128, dtype="float16") == ["cuda"] * 2
    for other in ({"target": "sm_80"}, {"latent": False}, {"dtype": "float32"}, {"rotary_dim": 32}, {"scale": -1}):
        assert chosen(**other) == ["cuda_sm80"] * 2
    assert chosen(head_dim=1032) == ["xla"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype_name", "heads", "dims"),
    [
        ("bfloat16", 128, (512, 64, None)),
        ("float16", 16, (512, 64, None)),
        ("float32", 32, (512, 64, None)),
        ("float16", 100, (256, 64, None)),
        ("bfloat16", 32, (384, 64, None)),
        ("bfloat16", 64, (1024, 128, 1000)),
        ("float32", 20, (1024, 128, 1000)),
    ],
    ids=str,
)
def test_large_head_dims_and_many_lists(implementation, dtype_name, heads, dims):
    sizes = dict(zip(("head_dim", "rotary_dim", "value_dim"), dims, strict=True), latent=dims[2] is None)
    arrays = compare_mla.inputs(batch=(1,), q_len=150, kv_len=48, heads=heads, kv_heads=1, dtype=dtype_name, **sizes)
    check(implementation, arrays, indices=lists(arrays, 400, margin=2), q_offset=-3)


@pytest.mark.gpu
@support.large
@pytest.mark.parametrize("implementation", ["cuda", "cuda_sm80"])
@pytest.mark.parametrize(("kv_len", "q_len"), [(2**22 + 64, 3), (64, 2**15 + 1)])
def test_offsets_past_31_bits(implementation, kv_len, q_len):
    """The keys or the queries have more than 2^31 elements. The last query picks the last two keys."""
    heads = 128

    @jax.jit
    def run():
        def last_out(query, key):
            indices = jnp.full((1, q_len, 1, 2), -1).at[0, -1, 0].set(jnp.array([kv_len - 2, kv_len - 1]))
            rotary = jnp.zeros((1, q_len, heads, 64), key.dtype), jnp.zeros((1, kv_len, 1, 64), key.dtype)
            options = {"scale": 2.0**-9, "is_causal": False, "implementation": implementation}
            out = jaxattn.sparse_mla_attention(query, rotary[0], key, rotary[1], None, indices, **options)
            return out[0, -1, -1].astype(jnp.float32).mean()

        key = jnp.zeros((1, kv_len, 1, 512), jnp.bfloat16).at[0, -2].set(1).at[0, -1].set(3)
        out, (d_query, d_key) = jax.value_and_grad(last_out, (0, 1))(jnp.zeros((1, q_len, heads, 512), key.dtype), key)
        return out, d_query[0, -1, -1], d_key[0, -3:, 0]

    out, d_query, d_key = run()
    assert out == 2
    compare.assert_rounds_to(d_query, 2.0**-9)
    compare.assert_rounds_to(d_key, np.array([0, 2.0**-10, 2.0**-10])[:, None])


@pytest.mark.gpu
def test_outputs_and_the_queries_gradients_repeat(implementation):
    arrays = absorbed(q_len=300, kv_len=500, heads=128, head_dim=512)
    arguments = {**arrays, "indices": lists(arrays, 300), "scale": 0.05, "q_offset": "end"}
    runs = [compare_mla.run(implementation, arguments, compare_mla.cotangents_for(arrays)) for _ in range(2)]
    compare.assert_same_bits(*[(results, gradients["query"], gradients["query_pe"]) for results, gradients in runs])
