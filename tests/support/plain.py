"""Plain attention in `jax.numpy`, for JAX to transform in the same ways as ours, and inputs to give both."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests import support

HEAD_DIM = 64

each_way = pytest.mark.parametrize(
    "implementation", ["xla", "cuda", pytest.param("cuda_sm80", marks=pytest.mark.gpu)], indirect=True
)
"""The transformations treat both families of kernels alike, so only one is simulated."""
on_kernels = pytest.mark.parametrize(
    "implementation", ["cuda", pytest.param("cuda_sm80", marks=pytest.mark.gpu)], indirect=True
)


def jit(fn, **options):
    """`jax.jit`, but on a CPU without the optimisations that would take most of these tests' time."""
    return jax.jit(fn, compiler_options=_quick_options(), **options)


@functools.cache
def _quick_options():
    options = {}
    for name, value in {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Options come and go between releases.
            jax.jit(abs, compiler_options={name: value}).lower(1).compile()
            options[name] = value
    return {} if support.has_gpu() else options


def plain(query, key, value, bias=None, *, q_offset=0):
    """Causal attention. Returns `(out, lse)`, computed in float32."""
    q, k, v = (x.astype(np.float32) for x in (query, key, value))
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], axis=-2) for x in (k, v))
    s = jnp.einsum("...thd,...shd->...hts", q, k, precision="highest") * q.shape[-1] ** -0.5
    s += 0 if bias is None else bias
    s = jnp.where(jnp.arange(k.shape[-3]) <= q_offset + jnp.arange(q.shape[-3])[:, None], s, -jnp.inf)
    out = jnp.einsum("...hts,...shd->...thd", jax.nn.softmax(s), v, precision="highest")
    return out.astype(query.dtype), jnp.swapaxes(jax.nn.logsumexp(s, -1), -1, -2)


def ours(implementation):
    """The same function as `plain`, on the named implementation."""
    options = {"is_causal": True, "return_residual": True, "precision": "highest"}
    return functools.partial(jaxattn.dot_product_attention, implementation=implementation, **options)


def inputs(implementation, batch=(2,), heads=4, kv_heads=2, q_len=5, kv_len=7):
    """Query, key and value, in a dtype that the implementation has its own code for."""
    rng = np.random.default_rng(0)
    dtype = np.float16 if implementation in ("cuda", "cuda_sm80") else np.float32
    shapes = [(q_len, heads), (kv_len, kv_heads), (kv_len, kv_heads)]
    return [rng.standard_normal((*batch, *shape, HEAD_DIM)).astype(dtype) for shape in shapes]


def loss(f):
    def value(*args):
        out, lse = f(*args)
        return jnp.sin(out.astype(np.float32)).sum() + jnp.cos(lse).sum()

    return value


def gradient(f):
    """The gradient of `loss(f)` with respect to every float argument."""

    def of(*args):
        floats = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating)]
        return jax.grad(loss(f), floats)(*args)

    return of


def with_gradient(f):
    return lambda *args: (f(*args), gradient(f)(*args))


def assert_same(found, expected):
    """Allows a few units in the last place of the coarsest dtype among the results."""
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True))
    tolerance = max({"bfloat16": 2e-2, "float16": 4e-3}.get(y.dtype.name, 2e-5) for _, y in pairs)
    for x, y in pairs:
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        assert np.abs(y).max() > 0
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * np.abs(y).max(), equal_nan=False)
