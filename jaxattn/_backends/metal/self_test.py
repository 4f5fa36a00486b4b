"""Tests each kernel on the GPU once in a process, before any call relies on it.

Asking Metal for the GPU's family would prove nothing, because virtual GPUs under-report theirs.
"""

import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.support import Run
from jaxattn._backends.common.target import Target, Unusable
from jaxattn._backends.metal import attention, decode, score_options
from jaxattn._backends.metal.runtime import entry_point, handler
from jaxattn._plan import Plan
from jaxattn._problems import Arrays, Attention, Call, Mode

_PROBES = ("loaded plain", "loaded transposed", "set by lane", "set by lane, transposed")


CHECKS = ("forward", "pre-pass", "backward", "bias gradient", "split-KV")
_SCALE = 0.25


def guarded(variant: str, source: str, run: Callable[[Call, Arrays], Arrays]) -> Run:
    """Wraps `run` for the registry, so that it raises `Unusable` if a kernel that the call needs fails its check.

    `source` is the registry entry's main kernel.
    """

    def checked(call: Call, arrays: Arrays, target: Target) -> Arrays:
        assert isinstance(call.problem, Attention)
        checks = ["split-KV"]
        if source != decode.KERNEL:
            checks = ["backward" if call.mode is Mode.BACKWARD else "forward"]
            checks += ["pre-pass"] * FlashGeometry.of(call.problem, arrays).options.has_prepass
            checks += ["bias gradient"] * ("d_bias" in call.outputs)
        if found := fault(variant, checks):
            raise Unusable(found)
        return run(call, arrays)

    return checked


def fault(variant: str, checks: Iterable[str] = CHECKS) -> str | None:
    """Why these kernels of the "matrix" or "scalar" variant cannot be trusted on this GPU, or None."""
    for check in (*["probe"] * (variant == "matrix"), *checks):
        if found := _failure(variant, check):
            return f"the Metal self-test failed: {found}"
    return None


@functools.cache
def _failure(variant: str, check: str) -> str | None:
    try:
        return probe() if check == "probe" else _attention(variant, check)
    except Unusable as error:
        return str(error)


def probe() -> str | None:
    """Checks the lane layout of `simdgroup_matrix`. The operands are small integers, so the matmuls are exact."""
    a, b = np.random.default_rng(0).integers(-8, 9, (2, 8, 8)).astype(np.float32)
    inputs, outputs = {"a": a, "b": b}, {"results": jax.ShapeDtypeStruct((4, 8, 8), np.float32)}
    params = score_options.pointers({**inputs, **outputs}, "a", "b", "results")
    step = entry_point.launch("arch/probe", {"Element": a.dtype, "SLICES": 1}, params, threadgroups=1, threads=32)
    results = handler.run_now(Plan("metal_probe", inputs, outputs, [step]), inputs)["results"]
    wrong = [how for how, x, y in zip(_PROBES, results, [a @ b, a @ b.T] * 2, strict=True) if not (x == y).all()]
    return f"an 8x8 simdgroup_matrix matmul is wrong with its operand {', and '.join(wrong)}" if wrong else None


def _attention(variant: str, check: str) -> str | None:
    """Compares a small causal call with NumPy.

    The flash kernels get two tiles with tails, two slices, and a first query that sees no key. The split-KV kernel gets
    two splits.
    """
    q_len, kv_len, head_dim, q_offset = (3, 600, 64, 590) if check == "split-KV" else (41, 41, 192, -1)
    rng = np.random.default_rng(0)
    lengths = {"query": q_len, "key": kv_len, "value": kv_len, "d_out": q_len}
    rows = {name: rng.uniform(-1, 1, (1, n, 1, head_dim)).astype(jnp.bfloat16) for name, n in lengths.items()}
    inputs = {name: rows[name] for name in ("query", "key", "value")}
    if check == "pre-pass":  # Of the three blocks that causality leaves, one is full, one empty and one partial.
        inputs["mask"] = np.ones((1, 1, q_len, kv_len), bool)
        inputs["mask"][..., 32:, :35] = False
    if check == "bias gradient":
        inputs["bias"] = rng.uniform(-1, 1, (1, 1, q_len, kv_len)).astype(np.float32)
    exact = _reference(inputs | rows, q_offset)

    problem = Attention(
        implementation=None, precision=jax.lax.Precision.HIGHEST, scale=_SCALE, q_offset=q_offset, window=(None, 0)
    )
    wanted = {"backward": ["d_query", "d_key", "d_value"], "bias gradient": ["d_bias"]}.get(check)
    if wanted:
        lse = exact["lse"].astype(np.float32)[None, None]
        out = exact["out"].astype(jnp.bfloat16)[None, :, None]
        inputs |= {"d_out": rows["d_out"], "out": out, "lse": lse, "lse_lo": np.zeros_like(lse)}
        plan = attention.plan_backward(FlashGeometry.of(problem, inputs), variant, wanted)
    else:
        g = FlashGeometry.of(problem, inputs)
        plan = decode.plan(g) if check == "split-KV" else attention.plan_forward(g, variant)
    found = handler.run_now(plan, inputs)

    # The backward pass reads `out` as it was rounded, and rounds its own results to bfloat16 too.
    tolerances = {name: 2**-6 * abs(exact[name]).max() for name in wanted} if wanted else {"out": 2**-8, "lse": 1e-4}
    for name, tolerance in tolerances.items():
        if not np.allclose(found[name].astype(np.float64).squeeze(), exact[name], rtol=0, atol=tolerance):
            return f"`{name}` of a small attention differs from the reference in the {check} check"
    return None


def _reference(arrays: dict[str, np.ndarray], q_offset: int) -> dict[str, np.ndarray]:
    """Causal attention of one head in float64, with its gradients."""
    x = {name: array.astype(np.float64).squeeze() for name, array in arrays.items()}
    probs = np.tril(np.exp(_SCALE * x["query"] @ x["key"].T + x.get("bias", 0)), q_offset) * x.get("mask", 1)
    row_sums = probs.sum(-1)
    probs /= np.where(row_sums, row_sums, 1)[:, None]
    out = probs @ x["value"]
    d_scores = probs * (x["d_out"] @ x["value"].T - (x["d_out"] * out).sum(-1, keepdims=True))
    with np.errstate(divide="ignore"):
        lse = np.log(row_sums)
    return {
        "out": out,
        "lse": lse,
        "d_query": _SCALE * d_scores @ x["key"],
        "d_key": _SCALE * d_scores.T @ x["query"],
        "d_value": probs.T @ x["d_out"],
        "d_bias": d_scores,
    }
