"""What every kernel of `gguf.matmul` needs to know about its operands."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._backends.common import expert_batch
from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.stacking import Stacking
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._problems import Arrays, Call, Shapes
from jaxattn._problems.quantized import ExpertMatmul, QuantizedMatmul
from jaxattn._quants.formats import CHUNK, Format

STEP = 256
"""The kernels walk along a row of the matrix in steps of this many weights."""
RESERVED_BYTES = 1024
"""The shared memory that the driver reserves for each CTA."""
_MAX_OUT_FEATURES = 2**30
_MAX_IN_FEATURES = 2**24  # A CTA addresses its rows of the matrix with 32-bit offsets.


def decline(shapes: Shapes) -> str | None:
    if (dtype := np.dtype(shapes["x"].dtype).name) not in ("bfloat16", "float16", "float32"):
        return f"the kernels take bfloat16, float16 and float32, but x is {dtype}"
    if shapes["weights"].shape[-2] > _MAX_OUT_FEATURES or shapes["x"].shape[-1] > _MAX_IN_FEATURES:
        return f"the kernels take matrices of up to {_MAX_OUT_FEATURES} rows and {_MAX_IN_FEATURES} columns"
    return None


def with_batch_folded(
    multiply: Callable[[QuantizedMatmul, Arrays, Gpu], jax.Array], call: Call, arrays: Arrays, target: Target
) -> Arrays:
    """Runs `multiply` on a stack of matrices.

    It gets `x` as `[matrices, rows, in_features]` or, beside `experts`, as `[tokens, slots or 1, in_features]`.
    """
    problem, gpu = call.problem, target.cuda_gpu
    assert isinstance(problem, QuantizedMatmul)
    if isinstance(problem, ExpertMatmul):
        return {"out": expert_batch.unfold(call, arrays, multiply(problem, expert_batch.fold(call, arrays), gpu))}
    stacking = Stacking(call, arrays)
    stacked = {"x": stacking.stack(arrays["x"]), "weights": stacking.stack_weights(arrays["weights"])}
    return {"out": stacking.unstack(multiply(problem, stacked, gpu))}


def result_of(folded: Arrays) -> jax.ShapeDtypeStruct:
    rows = folded.get("experts", folded["x"]).shape[:2]
    return jax.ShapeDtypeStruct((*rows, folded["weights"].shape[1]), folded["x"].dtype)


def float32_addends(precision: lax.Precision) -> int:
    """The bfloat16 addends that stand for a float32. Two keep 16 of its significant bits, and three keep all."""
    return 3 if precision == lax.Precision.HIGHEST else 2


def as_addends(x: jax.Array, count: int, axis: int) -> jax.Array:
    """Returns `x` with a new axis of 16-bit addends: `x` itself if `count` is 1, and otherwise bfloat16 parts of it."""
    if count == 1:
        return jnp.expand_dims(x, axis)
    x, addends = x.astype(np.float32), []
    for _ in range(count):
        # A cast to bfloat16 and back would be optimised away.
        addends.append(lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7))
        x -= addends[-1]
    return jnp.stack(addends, axis).astype(jnp.bfloat16)


def step_header_bytes(format: Format) -> int:
    return format.header_bytes * STEP // format.block


def row_params(format: Format, in_features: int) -> dict[str, int]:
    """The parameters that say how long a row of `x` and a row of the matrix are."""
    quant_size, header_size = format.section_sizes(in_features)
    return {
        "steps": math.ceil(in_features / STEP),
        "x_chunks": in_features // CHUNK,
        "quant_chunks": quant_size // CHUNK,
        "row_chunks": (quant_size + header_size) // CHUNK,
    }


def format_constants(format: Format) -> Constants:
    """The constants of quant_matmul/format.cuh, except for `MmaType`."""
    magnitudes = np.abs(np.array(format.codebook or [0] * 16, np.int8)).view("<i4")
    return {
        "QUANT_BITS": format.quant_bits,
        "QUANT_ZERO": format.quant_coding.zero,
        "QUANT_FLIP": format.quant_coding.flip,
        "GROUP": format.group,
        "SCALE_BITS": format.scale_bits,
        "SCALE_ZERO": format.scale_coding.zero,
        "SCALE_FLIP": format.scale_coding.flip,
        "HAS_MINIMUMS": bool(format.minimums),
        "HAS_FACTORS": bool(format.factors),
        "HEADER_BYTES": step_header_bytes(format),
        "CODEBOOK_SIGN": int(np.sign(sum(format.codebook[:8]))),
        **{f"CODEBOOK_{i}": int(word) for i, word in enumerate(magnitudes)},
    }
