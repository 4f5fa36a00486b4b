"""Bad input raises while tracing, and the message names the op, the argument and what came."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


GOOD = {"query": zeros(2, 5, 4, 8), "key": zeros(2, 7, 2, 8), "value": zeros(2, 7, 2, 3)}

SHARED = [
    ({"query": zeros(4, 8)}, ValueError, "query must have shape [..., T, H, D], but has (4, 8)"),
    ({"query": None}, TypeError, "query must be an array of numbers, but is None"),
    ({"query": zeros(2, 5, 4, 8, dtype="int32")}, TypeError, "query must be float16, bfloat16, float32 or float64"),
    ({"key": zeros(2, 7, 2, 8, dtype=jnp.float8_e4m3fn)}, TypeError, "but is float8_e4m3fn"),
    ({"value": zeros(2, 7, 2, 3, dtype="f2")}, TypeError, "value must have the query's dtype, float32, but is float16"),
    ({"key": zeros(1, 7, 2, 8)}, ValueError, "key must have the query's batch shape, (2,), but has (1,)"),
    ({"key": zeros(2, 7, 2, 9)}, ValueError, "key must have the query's head dim, 8, but has 9"),
    ({"value": zeros(2, 6, 2, 3)}, ValueError, "value must have the key's length and heads, (7, 2), but has (6, 2)"),
    ({"query": zeros(2, 5, 3, 8)}, ValueError, "3 query heads cannot share 2 key/value heads"),
    ({"key": zeros(2, 7, 0, 8), "value": zeros(2, 7, 0, 3)}, ValueError, "4 query heads cannot share 0"),
    ({"bias": zeros(2, 5, 7)}, ValueError, "bias must broadcast to [..., H, T, S] = (2, 4, 5, 7), but has shape (2, 5"),
    ({"bias": zeros(3, 2, 4, 5, 7)}, ValueError, "bias must broadcast"),
    ({"bias": zeros(5, 7, dtype=bool)}, TypeError, "mask="),
    ({"mask": zeros(5, 7)}, TypeError, "as bias=, and zeros and ones as mask > 0"),
    ({"mask": zeros(7, 5, dtype=bool)}, ValueError, "mask must broadcast"),
    ({"scale": float("nan")}, ValueError, "scale must be finite, but is nan"),
    ({"scale": np.float32("inf")}, ValueError, "scale must be finite, but is inf"),
    ({"scale": 1e300}, ValueError, "scale must be finite in float32, but is 1e+300"),
    ({"scale": zeros(4)}, TypeError, "scale must be one real number, but is an array float32[4]"),
    ({"scale": "1"}, TypeError, "scale must be an array of numbers, but is '1'"),
    ({"is_causal": "no"}, TypeError, "is_causal must be True or False"),
    ({"q_offset": "start"}, ValueError, "q_offset must be an int, an integer array or 'end', but is 'start'"),
    ({"q_offset": 1.5}, TypeError, "q_offset must have an integer dtype, but is float64"),
    ({"q_offset": zeros(3, dtype=int)}, ValueError, "q_offset must broadcast to the batch shape [...] = (2,)"),
    ({"precision": "best"}, ValueError, "precision must be None, a lax.Precision"),
    ({"implementation": "cudnn"}, ValueError, "pass 'cuda'"),
    (
        {"implementation": "triton"},
        ValueError,
        "one of 'cuda', 'cuda_sm80', 'metal', 'metal_scalar', 'xla', but is 'triton'",
    ),
]
KEY = np.zeros(2, np.uint32)
ATTENTION_ONLY = [
    ({"query_seq_lengths": zeros(2)}, TypeError, "query_seq_lengths must have an integer dtype, but is float32"),
    ({"key_value_seq_lengths": [1, 2, 3]}, ValueError, "key_value_seq_lengths must broadcast to the batch shape"),
    ({"local_window_size": -1}, ValueError, "local_window_size must not be negative"),
    ({"local_window_size": (3, -1), "is_causal": True}, ValueError, "but is (3, -1)"),
    ({"local_window_size": (1, 2, 3)}, TypeError, "local_window_size must be an int or a pair"),
    ({"local_window_size": 2.0}, TypeError, "but is 2.0"),
    ({"segment_ids": zeros(2, 5, dtype=int)}, ValueError, "segment_ids must be a pair"),
    ({"segment_ids": (zeros(2, 5, dtype=int),) * 2}, ValueError, "shape [..., S] = (2, 7), but has (2, 5)"),
    ({"segment_ids": (zeros(2, 5), zeros(2, 7))}, TypeError, "segment_ids must have an integer dtype"),
    ({"soft_cap": 0}, ValueError, "soft_cap must be positive"),
    ({"soft_cap": float("inf")}, ValueError, "soft_cap must be finite"),
    ({"sinks": zeros(2)}, ValueError, "sinks must have shape [H] = (4,), but has (2,)"),
    ({"score_mod": 3}, TypeError, "score_mod must be a function of (score, batch, head, q_pos, kv_pos), but is 3"),
    ({"mask_mod": lambda p, j: p > j}, TypeError, "mask_mod must be a function of (batch, head, q_pos, kv_pos)"),
    ({"score_mod": lambda s, *_: s + jnp.ones(2)}, TypeError, "score_mod must return one real number, but returned"),
    ({"score_mod": lambda *_: None}, TypeError, "but returned None"),
    ({"mask_mod": lambda b, h, p, j: 1.0 * p}, TypeError, "mask_mod must return one bool"),
    ({"mask_mod": lambda *_: True, "q_offset": 2**40}, ValueError, "with a modifier or dropout, q_offset must be"),
    ({"dropout_rate": 1.0, "dropout_rng": KEY}, ValueError, "dropout_rate must be at least 0 and below 1, but is 1.0"),
    ({"dropout_rate": -0.1, "dropout_rng": KEY}, ValueError, "but is -0.1"),
    ({"dropout_rate": 0.1}, ValueError, "dropout_rng must be one PRNG key when dropout_rate is not 0, but is None"),
    ({"dropout_rate": 0.1, "dropout_rng": 42}, TypeError, "dropout_rng must be one PRNG key"),
    ({"dropout_rate": 0.1, "dropout_rng": np.stack([KEY] * 3)}, TypeError, "but is an array uint32[3, 2]"),
    ({"return_residual": "lse"}, TypeError, "return_residual must be True or False"),
]


def raises(op, error, text):
    return pytest.raises(error, match=f"^{op}: .*{re.escape(text)}")


@pytest.mark.parametrize(
    ("op", "changes", "error", "text"),
    [("dot_product_attention", *case) for case in SHARED + ATTENTION_ONLY]
    + [("attention_with_weights", *case) for case in SHARED],
)
def test_bad_argument(op, changes, error, text):
    with raises(op, error, text):
        jax.eval_shape(lambda: getattr(jaxattn, op)(**GOOD | changes))


@pytest.mark.parametrize(("name", "value"), [("return_max_logit", True), ("dropout_rate", 0.1), ("block_size", 3)])
def test_static_argument_that_is_traced(name, value):
    with pytest.raises(TypeError, match=f"^dot_product_attention: {name} .* known while tracing, but is a traced"):
        jax.jit(lambda x: jaxattn.dot_product_attention(**GOOD, **{name: x}))(value)


@pytest.mark.parametrize("name", ["cuda", "cuda_sm80", "metal"])
@pytest.mark.parametrize("op", ["dot_product_attention", "attention_with_weights"])
def test_named_implementation_never_falls_back(op, name):
    arrays = jax.device_put(GOOD, jax.devices("cpu")[0])
    with raises(op, ValueError, f"implementation='{name}' cannot run this call"):
        getattr(jaxattn, op)(**arrays, implementation=name)


@pytest.mark.parametrize(
    ("outs", "lses", "axis", "error", "text"),
    [
        (zeros(2, 5, 4, 8), zeros(2, 4, 5), 0, ValueError, "(2, 5, 4), but has (2, 4, 5)"),
        ([zeros(5, 4, 8)] * 2, [zeros(5, 4)] * 3, 0, ValueError, "(2, 5, 4), but has (3, 5, 4)"),
        ([zeros(5, 4, 8), zeros(5, 4, 9)], [zeros(5, 4)] * 2, 0, ValueError, "outs must hold arrays of one shape"),
        ([], [], 0, ValueError, "but holds none"),
        (zeros(2, 8, dtype=int), zeros(2), 0, TypeError, "outs must be float16"),
        (zeros(2, 8), zeros(2), -1, ValueError, "axis must be an axis of the stacked outs other than the last"),
        (zeros(2, 8), zeros(2), 2, ValueError, "but is 2"),
        (zeros(2, 8), zeros(2), None, TypeError, "axis must be an int, but is None"),
    ],
)
def test_bad_merge(outs, lses, axis, error, text):
    with raises("merge_attention", error, text):
        jaxattn.merge_attention(outs, lses, axis=axis)
