"""`mla_attention`'s results and gradients on every implementation."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn._backends.common.target import Target
from jaxattn._backends.cuda.runtime import compiler, device
from tests.support import compare, compare_mla
from tests.support.compare_mla import check


def deepseek(dtype="bfloat16", **sizes):
    return compare_mla.inputs(dtype=dtype, **{"q_len": 70, "heads": 2, "kv_heads": 2, "head_dim": 128} | sizes)


def test_a_shared_rotary_key(implementation, dtype):
    check(implementation, deepseek(dtype, q_len=140, kv_len=200), q_offset="end")


def test_a_causal_call_with_more_keys_than_queries_needs_an_offset():
    query, key, value = compare.ramp(1, 8, "float32", head_dim=8)
    attend = functools.partial(jaxattn.mla_attention, query, query, key, key, value, scale=1.0, implementation="xla")
    with pytest.raises(ValueError, match=r"^mla_attention: .* needs q_offset= when T = 1 and S = 8 .*'end'"):
        attend()
    for options, mean in [({"q_offset": "end"}, 4.5), ({"q_offset": 0}, 1), ({"is_causal": False}, 4.5)]:
        compare.assert_rounds_to(attend(**options), mean)


def test_a_rotary_key_for_each_head(implementation):
    check(implementation, deepseek(shared=False, head_dim=64, rotary_dim=24), is_causal=False)


def test_few_key_heads(implementation):
    """There are so few KV heads that the dK/dV kernels use GQA splits."""
    check(implementation, deepseek(batch=(1,), q_len=900, kv_len=20, heads=4, kv_heads=1), q_offset=-3)


def test_options_with_nan_in_the_padding(implementation):
    arrays = deepseek(q_len=140)
    lengths = {"query_seq_lengths": np.array([0, 70]), "key_value_seq_lengths": np.array([50, 60])}
    spoiled = {name: x.copy() for name, x in arrays.items()}
    for name, x in spoiled.items():
        x[:, 70 if "query" in name else 60 :] = np.nan
    check(implementation, arrays, **lengths, sinks=compare.normal((2,)), local_window_size=40, spoiled=spoiled)


def test_head_dims_that_must_be_joined_and_the_gradients_of_bias_and_scale(implementation):
    arrays = deepseek(q_len=20, head_dim=45, rotary_dim=19, value_dim=64)
    check(implementation, arrays, bias=compare.normal((2, 20, 20)), scale=np.array(0.2, np.float32))


def test_dropout_and_modifiers_are_those_of_plain_attention():
    arrays, slopes = deepseek("float32", q_len=9, head_dim=8, rotary_dim=4, shared=False), jnp.array([0.5, 2.0])
    options = {"scale": 0.3, "dropout_rate": 0.3, "dropout_rng": jax.random.key(0), "implementation": "xla"}
    options |= {"score_mod": lambda s, b, h, i, j: s + slopes[h] * (j - i), "is_causal": True}
    query, key = (np.concatenate([arrays[name], arrays[f"{name}_pe"]], -1) for name in ("query", "key"))
    plain = jaxattn.dot_product_attention(query, key, arrays["value"], **options)
    compare.assert_within(jaxattn.mla_attention(**arrays, **options), plain, 1e-6)


def test_no_keys(implementation):
    arrays = deepseek(kv_len=0)
    arguments = {**arrays, "scale": 1.0, "q_offset": 0}
    results, gradients = compare_mla.run(implementation, arguments, compare_mla.cotangents_for(arrays))
    assert np.isneginf(results["lse"]).all()
    assert not any(x.any() for x in [results["out"], *gradients.values()])


@pytest.mark.parametrize(("implementation", "joins"), [("cuda", False), ("cuda_sm80", True)])
def test_hopper_joins_nothing_in_memory(implementation, joins):
    def loss(arrays):
        return jaxattn.mla_attention(**arrays, scale=0.1, implementation=implementation).sum()

    with (
        mock.patch.object(device, "current_target", lambda: Target("sm_90", device.named_gpu("sm_90"))),
        mock.patch.object(compiler, "images", lambda kernels, arch: dict.fromkeys(kernels, b"image")),
    ):
        text = jax.jit(jax.grad(loss)).trace(deepseek(q_len=71)).lower(lowering_platforms=("cuda",)).as_text()
    assert "jaxattn_flash_backward" in text
    assert bool(re.search(r"x192xbf16", text)) == joins


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [(128, 64, 128), (64, 32, 64), (192, 64, 256), (512, 64, 512)])
@pytest.mark.parametrize("shared", [True, False])
def test_many_tiles(dims, shared):
    sizes = dict(zip(("head_dim", "rotary_dim", "value_dim"), dims, strict=True))
    check("cuda", deepseek(q_len=700, heads=8, kv_heads=8, shared=shared, **sizes))
