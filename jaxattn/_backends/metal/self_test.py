"""Tries the GPU before a process first trusts it. A family of GPU proves nothing: virtual ones under-report theirs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.support import Run
from jaxattn._backends.common.target import Target, Unusable
from jaxattn._backends.metal import attention, score_options
from jaxattn._backends.metal.runtime import entry_point, handler
from jaxattn._plan import Plan
from jaxattn._problems import Arrays, Attention, Call

_PROBES = ("loaded plain", "loaded transposed", "set by lane", "set by lane, transposed")


def guarded(variant: str, run: Callable[[Call, Arrays], Arrays]) -> Run:
    """The registry's `run`, which raises `Unusable` if the self-test fails."""

    def checked(call: Call, arrays: Arrays, target: Target) -> Arrays:
        if found := fault(variant):
            raise Unusable(found)
        return run(call, arrays)

    return checked


@functools.cache
def fault(variant: str) -> str | None:
    """Why the arm cannot be trusted here, or None."""
    try:
        found = (probe() if variant == "matrix" else None) or _attention(variant)
    except Unusable as error:
        found = str(error)
    return found and f"the Metal self-test failed: {found}"


def probe() -> str | None:
    """Small integers, so that the products are exact."""
    a, b = np.random.default_rng(0).integers(-8, 9, (2, 8, 8)).astype(np.float32)
    inputs, outputs = {"a": a, "b": b}, {"products": jax.ShapeDtypeStruct((4, 8, 8), np.float32)}
    params = score_options.pointers({**inputs, **outputs}, "a", "b", "products")
    step = entry_point.launch("arch/probe", {"Element": a.dtype, "SLICES": 1}, params, groups=1, threads=32)
    products = handler.run_now(Plan("metal_probe", inputs, outputs, [step]), inputs)["products"]
    wrong = [how for how, x, y in zip(_PROBES, products, [a @ b, a @ b.T] * 2, strict=True) if not (x == y).all()]
    return f"an 8x8 simdgroup_matrix product is wrong with its operand {', and '.join(wrong)}" if wrong else None


def _attention(variant: str) -> str | None:
    """Two tiles with tails, two slices, and a first query that sees nothing."""
    length, width = 41, 192
    query, key, value = np.random.default_rng(0).uniform(-1, 1, (3, length, width)).astype(jnp.bfloat16)
    inputs = {"query": query[None, :, None], "key": key[None, :, None], "value": value[None, :, None]}
    problem = Attention(
        implementation=None, precision=jax.lax.Precision.HIGHEST, scale=0.25, q_offset=-1, window=(None, 0)
    )
    found = handler.run_now(attention.plan_forward(FlashGeometry.of(problem, inputs), variant), inputs)

    q, k, v = (x.astype(np.float64) for x in (query, key, value))
    weights = np.tril(np.exp(0.25 * q @ k.T), -1)
    totals = weights.sum(-1)
    with np.errstate(divide="ignore"):
        exact = {"out": weights @ v / np.where(totals, totals, 1)[:, None], "lse": np.log(totals)}
    for name, tolerance in {"out": 2**-8, "lse": 1e-4}.items():
        if not np.allclose(found[name].astype(np.float64).squeeze(), exact[name], rtol=0, atol=tolerance):
            return f"`{name}` of a small attention differs from the reference"
    return None
