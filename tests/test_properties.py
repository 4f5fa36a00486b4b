"""Seeded random calls against the oracle."""

import hypothesis
import hypothesis.strategies as st
import numpy as np

from tests import compare
from tests.compare import normal

LENGTHS = st.sampled_from([257, 130, 1, 2, 64, 65, 127, 256, 300]) | st.integers(1, 330)


@st.composite
def calls(draw, with_extras):
    """Without extras, a call needs only options that all kernels take, and one of three variants of them."""
    batch = draw(st.sampled_from([(2,), (), (1,), (2, 2)]))
    q_len, kv_len, kv_heads = draw(LENGTHS), draw(LENGTHS), draw(st.integers(1, 2))
    heads, seed = kv_heads * draw(st.integers(1, 3)), draw(st.integers(0, 1000))
    rng = np.random.default_rng(seed)
    kind = {"dtype": "float32", "head_dim": 12, "value_dim": 20} if with_extras else {"dtype": "bfloat16"}
    arrays = compare.inputs(batch=batch, q_len=q_len, kv_len=kv_len, heads=heads, kv_heads=kv_heads, seed=seed, **kind)

    def per_item(low, high):
        return np.asarray(rng.integers(low, high + 1, batch, np.int32))

    def broadcast_shape():
        return tuple(size if rng.random() < 0.6 else 1 for size in (*batch, heads, q_len, kv_len))

    sides = st.integers(0, 200)
    options = {"is_causal": draw(st.booleans()), "local_window_size": draw(st.none() | st.tuples(sides, sides))}
    options["q_offset"] = draw(st.sampled_from(["end", per_item(-q_len, kv_len)]) | st.integers(-q_len, kv_len))
    extras = {
        "bias": normal(broadcast_shape(), seed=seed),
        "mask": rng.random(broadcast_shape()) < 0.8,
        "scale": np.array(rng.uniform(-1, 1), np.float32),
        "query_seq_lengths": per_item(0, q_len + 2),
        "key_value_seq_lengths": per_item(0, kv_len + 2),
        "segment_ids": tuple(np.sort(rng.integers(0, 3, (*batch, size), np.int32)) for size in (q_len, kv_len)),
        "soft_cap": 2.0,
        "sinks": normal(heads, seed=seed),
    }
    return arrays, options | {name: x for name, x in extras.items() if with_extras and rng.random() < 0.4}


EXAMPLES = hypothesis.settings(max_examples=12, phases=[hypothesis.Phase.generate])


@EXAMPLES
@hypothesis.given(calls(with_extras=False))
def test_shapes_offsets_and_windows(implementation, call):
    arrays, options = call
    compare.check(implementation, *arrays, **options)


@EXAMPLES
@hypothesis.given(calls(with_extras=True))
def test_combinations_of_options(call):
    arrays, options = call
    compare.check("xla", *arrays, **options)
