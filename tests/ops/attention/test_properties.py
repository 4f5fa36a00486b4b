"""Seeded random calls against the oracle."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from tests.support import compare
from tests.support.compare import normal

pytestmark = pytest.mark.metal

LENGTHS = st.sampled_from([257, 130, 1, 2, 64, 65, 127, 256, 300]) | st.integers(1, 330)
HEAD_DIMS = [(12, 20), (64, 64), (128, 128), (192, 128), (256, 256), (512, 512), (576, 512)]


@st.composite
def calls(draw, dtypes=("bfloat16",), head_dims=((64, 64),), with_extras=False):
    """Without extras, a call needs one of only three variants of the kernels."""
    batch = draw(st.sampled_from([(2,), (), (1,), (2, 2)]))
    q_len, kv_len, kv_heads = draw(LENGTHS), draw(LENGTHS), draw(st.integers(1, 2))
    heads, seed = kv_heads * draw(st.integers(1, 3)), draw(st.integers(0, 10**6))
    rng = np.random.default_rng(seed)
    head_dim, value_dim = head_dims[rng.integers(len(head_dims))]
    kind = {"dtype": dtypes[rng.integers(len(dtypes))], "head_dim": head_dim, "value_dim": value_dim}
    arrays = compare.inputs(batch=batch, q_len=q_len, kv_len=kv_len, heads=heads, kv_heads=kv_heads, seed=seed, **kind)

    def per_sequence(low, high):
        return np.asarray(rng.integers(low, high + 1, batch, np.int32))

    def broadcast_shape():
        return tuple(size if rng.random() < 0.6 else 1 for size in (*batch, heads, q_len, kv_len))

    sides = st.integers(0, 200)
    options = {"is_causal": draw(st.booleans()), "local_window_size": draw(st.none() | st.tuples(sides, sides))}
    options["q_offset"] = draw(st.sampled_from(["end", per_sequence(-q_len, kv_len)]) | st.integers(-q_len, kv_len))
    extras = {
        "bias": normal(broadcast_shape(), rng.choice([kind["dtype"], "float32"]), seed),
        "mask": rng.random(broadcast_shape()) < 0.8,
        "scale": np.array(rng.uniform(-3, 3) / head_dim**0.5, np.float32),
        "query_seq_lengths": per_sequence(0, q_len + 2),
        "key_value_seq_lengths": per_sequence(0, kv_len + 2),
        "segment_ids": tuple(np.sort(rng.integers(0, 3, (*batch, size), np.int32)) for size in (q_len, kv_len)),
        "soft_cap": 2.0,
        "sinks": normal(heads, seed=seed),
        "score_mod": lambda s, b, h, p, j: s * (1 + h / 4) + (p - j) * (b + 1) / 64,
        "mask_mod": lambda b, h, p, j: (p // 100 + j // 128 + h + b) % 3 != 0,
    }
    return arrays, options | {name: x for name, x in extras.items() if with_extras and rng.random() < 0.35}


def check(implementation, strategy, count):
    @hypothesis.settings(max_examples=count, phases=[hypothesis.Phase.generate])
    @hypothesis.given(strategy)
    def run(call):
        arrays, options = call
        slope = {"score_mod_slope": lambda s, b, h, p, j: 1 + h / 4} if "score_mod" in options else {}
        compare.check(implementation, *arrays, **options, for_oracle=slope)

    run()


def test_shapes_offsets_and_windows(implementation):
    check(implementation, calls(), 12)


@pytest.mark.slow
def test_combinations_of_options(implementation, finest):
    """Each combination is a kernel of its own, which takes seconds to build for the simulator."""
    strategy = calls((finest, "bfloat16"), HEAD_DIMS[:4] if implementation == "xla" else HEAD_DIMS, with_extras=True)
    check(implementation, strategy, 8)
