"""`attention_with_weights` against the oracle. tests/ops/attention/test_hard_inputs.py runs it too."""

import jax
import numpy as np
import pytest

import jaxattn
from tests.support import compare, oracle
from tests.support.compare import normal

T, S = 150, 203


def inputs(dtype="bfloat16", **changes):
    return compare.inputs(**{"q_len": T, "kv_len": S, "dtype": dtype} | changes)


def keep(*shape):
    return np.random.default_rng(0).random(shape) < 0.7


@pytest.mark.parametrize("element", ["float16", "bfloat16", "float32", "float64"])
def test_everything_together(implementation, element):
    options = {"bias": normal((1, 4, T, S), element, 5), "mask": keep(2, 1, T, S), "scale": np.array(0.2, element)}
    with jax.enable_x64(element == "float64"):
        arrays = inputs(element, head_dim=40, value_dim=24)
        compare.check_weights(implementation, *arrays, **options, is_causal=True, q_offset=np.array([-7, 60], "i4"))


@pytest.mark.parametrize(
    "shape",
    [
        {"q_len": 1, "kv_len": 1},
        {"q_len": 1, "kv_len": 520},
        {"q_len": 300, "kv_len": 63, "batch": ()},
        {"q_len": 129, "kv_len": 128, "batch": (2, 2), "heads": 3, "kv_heads": 1},
        {"head_dim": 19, "value_dim": 7},
        {"head_dim": 192, "value_dim": 264, "batch": (1,)},
    ],
    ids=str,
)
def test_shapes(implementation, shape):
    compare.check_weights(implementation, *inputs(**shape))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"is_causal": True, "q_offset": "end"}, id="end"),
        pytest.param({"is_causal": True, "q_offset": -140}, id="queries-that-see-nothing"),
        pytest.param({"bias": normal((2, 1, 1, S), seed=5)}, id="bias-per-key"),
        pytest.param({"bias": normal((T, 1), seed=5)}, id="bias-per-query"),
        pytest.param({"bias": np.where(keep(2, 4, T, S), 0, -np.inf).astype("f2")}, id="bias-that-masks"),
        pytest.param({"mask": keep(S).astype(np.int8)}, id="integer-mask"),
        pytest.param({"scale": 0}, id="zero-scale"),
        pytest.param({"scale": -4.0}, id="sharp-negative-scale"),
    ],
)
def test_option(implementation, options):
    compare.check_weights(implementation, *inputs(), **options)


@pytest.mark.parametrize("result", ["out", "weights"])
def test_gradient_of_one_result(implementation, result):
    compare.check_weights(implementation, *inputs(), results=(result,), is_causal=True)


def test_true_float32(implementation):
    compare.check_weights(implementation, *inputs("float32"), precision="highest")


def test_hidden_weights_are_exactly_zero(implementation):
    mask = keep(T, S)
    mask[5] = False
    _, weights = jaxattn.attention_with_weights(*inputs(), mask=mask, is_causal=True, implementation=implementation)
    expected = oracle.Attention(*inputs(), mask=mask, is_causal=True).weights == 0
    np.testing.assert_array_equal(np.asarray(weights) == 0, expected)
