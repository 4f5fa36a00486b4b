"""What the `jax.numpy` implementation promises besides its values: derivatives, memory, and work that it skips."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn._backends.xla import attention, scores
from jaxattn._problems import Call, Mode
from jaxattn._transforms import autodiff
from tests.support import compare, oracle
from tests.support.compare import normal

on_xla = functools.partial(jaxattn.dot_product_attention, implementation="xla")
T, S = 260, 270


def with_options():
    """Gives a function of float64 arrays, the oracle's version of it, and arrays with empty and padded rows."""
    query, key, value = compare.inputs(q_len=T, kv_len=S, heads=2, kv_heads=1, head_dim=4, dtype="float64")
    query[0, 200:], key[1, 150:], value[1, 150:] = np.nan, np.inf, np.nan
    arrays = {"query": query, "key": key, "value": value, "bias": normal((T, S), "float64"), "scale": np.array(0.4)}
    arrays["bias"][100] = -np.inf
    options = {"is_causal": True, "q_offset": -3, "soft_cap": 3.0}
    options |= {"query_seq_lengths": np.array([200, T]), "key_value_seq_lengths": np.array([S, 150])}

    def attend(arrays):
        return dict(zip(("out", "lse"), on_xla(**arrays, **options, return_residual=True), strict=True))

    return attend, lambda arrays: oracle.Attention(**arrays, **options), arrays


def with_weights():
    query, key, value = compare.inputs(q_len=140, kv_len=20, heads=2, kv_heads=1, head_dim=4, dtype="float64")
    arrays = {"query": query, "key": key, "value": value, "bias": normal((2, 1, 20), "float64")}
    options = {"is_causal": True, "q_offset": -3}

    def attend(arrays):
        results = jaxattn.attention_with_weights(**arrays, **options, implementation="xla")
        return dict(zip(("out", "weights"), results, strict=True))

    return attend, lambda arrays: oracle.Attention(**arrays, **options), arrays


def like(arrays, seed):
    return {name: normal(x.shape, "float64", (seed, i)) for i, (name, x) in enumerate(arrays.items())}


def assert_is_slope(actual, fn, arrays, direction):
    """Compares `actual` with central differences of `fn`, which gives a dict."""
    step = 1e-5
    ahead, behind = (fn({name: x + h * direction[name] for name, x in arrays.items()}) for h in (step, -step))
    for name, x in actual.items():
        slope = (np.nan_to_num(ahead[name], neginf=0) - np.nan_to_num(behind[name], neginf=0)) / (2 * step)
        compare.assert_within(x, slope, 1e-6 * compare.largest(slope), name)


@pytest.mark.parametrize("case", [with_options, with_weights])
def test_forward_mode(x64, case):
    attend, reference, arrays = case()
    direction = like(arrays, 1)
    _, tangents = jax.jit(lambda x, t: jax.jvp(attend, (x,), (t,)))(arrays, direction)
    assert_is_slope(tangents, lambda x: vars(reference(x)), arrays, direction)


@pytest.mark.sampled
@pytest.mark.parametrize("case", [with_options, with_weights])
@pytest.mark.parametrize("outer", ["forward", "reverse"])
def test_second_derivatives(x64, case, outer):
    attend, reference, arrays = case()
    direction, cotangents = like(arrays, 1), like(jax.eval_shape(attend, arrays), 2)

    def gradient(x):
        return jax.vjp(attend, x)[1](cotangents)[0]

    def hessian_product(x):  # The Hessian is symmetric, so both orders give the same.
        return jax.jvp(gradient, (x,), (direction,))[1] if outer == "forward" else jax.vjp(gradient, x)[1](direction)[0]

    assert_is_slope(jax.jit(hessian_product)(arrays), lambda x: reference(x).gradients(**cotangents), arrays, direction)


def test_third_derivative(x64):
    """With scores 0 and x and values 0 and 1, the output is the logistic function of x."""

    def logistic(x):
        return on_xla(jnp.ones((1, 1, 1)), jnp.stack([0, x]).reshape(2, 1, 1), jnp.arange(2.0).reshape(2, 1, 1)).sum()

    y = 1 / (1 + np.exp(-0.3))
    third = jax.jit(jax.grad(jax.grad(jax.grad(logistic))))(0.3)
    np.testing.assert_allclose(third, y * (1 - y) * (1 - 6 * y + 6 * y**2), rtol=1e-12)


def lowered_gradient(length, *, heads=4, kv_heads=4, bias=False, **options):
    shapes = [(1, length, heads, 64), *[(1, length, kv_heads, 64)] * 2, *[(length, length)] * bias]
    on_cpu = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
    arrays = [jax.ShapeDtypeStruct(shape, "float32", sharding=on_cpu) for shape in shapes]
    return jax.jit(jax.grad(lambda *xs: on_xla(*xs, **options).sum(), range(len(arrays)))).lower(*arrays)


@pytest.mark.parametrize(
    ("options", "mebibytes"),
    [
        pytest.param({"length": 32768, "is_causal": True}, 256, id="long"),
        pytest.param({"length": 8192, "heads": 8, "bias": True}, 256, id="bias-of-256-MiB-for-8-heads"),
    ],
)
def test_gradient_needs_little_temporary_memory(options, mebibytes):
    assert lowered_gradient(**options).compile().memory_analysis().temp_size_in_bytes < mebibytes * 2**20


def test_program_does_not_grow_with_the_sequence():
    short, long = (lowered_gradient(length, is_causal=True).as_text().count("\n") for length in (4096, 2**20))
    assert short == long


@pytest.mark.parametrize(
    ("options", "tiles"),
    [
        pytest.param({}, 16, id="full"),
        pytest.param({"is_causal": True}, 10, id="causal"),
        pytest.param({"local_window_size": (10, 0)}, 7, id="window"),
        pytest.param({"is_causal": True, "q_offset": np.array([-512])}, 3, id="offset-array"),
        pytest.param({"query_seq_lengths": [300], "key_value_seq_lengths": [700]}, 6, id="lengths"),
        pytest.param({"segment_ids": np.arange(1024) // 512}, 8, id="segments"),
        pytest.param({"mask_mod": lambda b, h, p, j: p == j}, 4, id="mask_mod"),
    ],
)
def test_hidden_tiles_are_skipped(monkeypatch, options, tiles):
    visits, real = [], scores.scores

    def counted(tile, operands):
        jax.debug.callback(lambda: visits.append(1))
        return real(tile, operands)

    monkeypatch.setattr(scores, "scores", counted)
    arrays = compare.inputs(batch=(1,), q_len=1024, heads=1, kv_heads=1, head_dim=2)
    monkeypatch.setattr(autodiff, "apply", run_directly)
    jax.block_until_ready(jax.jit(lambda *xs: on_xla(*xs, **options))(*arrays))
    jax.effects_barrier()
    assert len(visits) == tiles


def run_directly(problem, operands):
    """Runs the forward pass without the primitive, whose lowering cannot hold a callback."""
    batch = Call(problem, Mode.FORWARD, tuple(operands), ("out", "lse")).batch_shape(operands)
    return attention.forward(problem, operands, batch)


def test_export_with_symbolic_sizes():
    query, key = jax.export.symbolic_args_specs(compare.inputs()[:2], ("b, t, _, _", "b, s, _, _"))
    options = {"is_causal": True, "q_offset": "end", "local_window_size": 5, "precision": "highest"}
    exported = jax.export.export(jax.jit(functools.partial(on_xla, **options)))(query, key, key)
    arrays = compare.inputs(batch=(3,), q_len=9, kv_len=14)
    compare.Expected(*arrays, **options).check_results(out=exported.call(*arrays))
