"""Plans the GEMV kernel of `gguf.matmul`, which multiplies a few rows by a quantised matrix."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.stacking import Stacking
from jaxattn._backends.common.target import Gpu, LeftToXla, Target
from jaxattn._backends.cuda.quant_matmul.tiles import MAX_ROWS, STEP, Footprint, choose
from jaxattn._backends.cuda.runtime import handler
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Plan, Pointer
from jaxattn._problems import Arrays, Call, Shapes
from jaxattn._problems.quantized import QuantizedMatmul
from jaxattn._quants.formats import CHUNK, Format

KERNEL = EntryPoint("quant_matmul/gemv.cu")
_MAX_OUT_FEATURES = 2**30
_MAX_IN_FEATURES = 2**24  # A CTA addresses its rows of the matrix with 32-bit offsets.


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    if (rows := Stacking(call, shapes).rows) > MAX_ROWS:
        return LeftToXla(f"the kernel takes up to {MAX_ROWS} rows, and XLA's matmul takes these {rows}")
    if (dtype := np.dtype(shapes["x"].dtype).name) not in ("bfloat16", "float16", "float32"):
        return f"the kernel takes bfloat16, float16 and float32, but x is {dtype}"
    if shapes["weights"].shape[-2] > _MAX_OUT_FEATURES or shapes["x"].shape[-1] > _MAX_IN_FEATURES:
        return f"the kernel takes matrices of up to {_MAX_OUT_FEATURES} rows and {_MAX_IN_FEATURES} columns"
    return None


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    problem, gpu = call.problem, target.cuda_gpu
    assert isinstance(problem, QuantizedMatmul)
    stacking = Stacking(call, arrays)
    x, weights = stacking.stack(arrays["x"]), stacking.stack_weights(arrays["weights"])
    out = jax.ShapeDtypeStruct((*x.shape[:2], weights.shape[1]), x.dtype)
    inputs = {"x": _as_addends(x, problem.precision), "weights": weights}
    return {"out": stacking.unstack(handler.run(plan(problem.format, inputs, out, gpu), inputs, gpu)["out"])}


def _as_addends(x: jax.Array, precision: lax.Precision) -> jax.Array:
    """Returns `x` as `[matrices, addends, rows, in_features]` in a 16-bit dtype.

    A float32 is split into bfloat16 addends. Two of them keep 16 of its significant bits, and three keep all.
    """
    if x.dtype != np.float32:
        return x[:, None]
    x_addends = []
    for _ in range(3 if precision == lax.Precision.HIGHEST else 2):
        # A cast to bfloat16 and back would be optimised away.
        x_addends.append(lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7))
        x -= x_addends[-1]
    return jnp.stack(x_addends, axis=1).astype(jnp.bfloat16)


def plan(format: Format, inputs: Shapes, out: jax.ShapeDtypeStruct, gpu: Gpu) -> Plan:
    matrices, x_addends, rows, in_features = inputs["x"].shape
    out_features = out.shape[-1]
    footprint = Footprint(format, x_addends, max_rows=1 if rows == 1 else MAX_ROWS)
    tiles = choose(footprint, matrices, out_features, gpu)
    ctas_per_matrix = math.ceil(out_features / tiles.features)
    constants = {
        **_format_constants(format),
        "Element": np.dtype(out.dtype),
        "MmaType": np.dtype(inputs["x"].dtype),
        "X_ADDENDS": x_addends,
        "MAX_ROWS": footprint.max_rows,
        "HEADER_BYTES": footprint.header_bytes,
        "ROW_TILES": tiles.row_tiles,
        "STAGE_STEPS": tiles.stage_steps,
        "PRODUCERS": tiles.producers,
        "K_WARPS": tiles.k_warps,
        "STAGES": tiles.stages,
        "BLOCKS_PER_SM": tiles.blocks_per_sm,
    }
    quant_size, header_size = format.section_sizes(in_features)
    params = {
        **{name: Pointer(name) for name in ("x", "weights", "out")},
        "rows": rows,
        "out_features": out_features,
        "steps": math.ceil(in_features / STEP),
        "x_chunks": in_features // CHUNK,
        "quant_chunks": quant_size // CHUNK,
        "row_chunks": (quant_size + header_size) // CHUNK,
        "ctas_per_matrix": ctas_per_matrix,
    }
    launch = KERNEL.launch(
        constants,
        params,
        blocks=matrices * ctas_per_matrix,
        threads=32 * tiles.warps,
        shared_bytes=footprint.shared_bytes(tiles),
    )
    return Plan("quantized_matvec", inputs, {"out": out}, [launch])


def _format_constants(format: Format) -> Constants:
    sizes = np.abs(np.array(format.codebook or [0] * 16, np.int8)).view("<i4")
    return {
        **{f"CODEBOOK_{i}": int(word) for i, word in enumerate(sizes)},
        "CODEBOOK_SIGN": int(np.sign(sum(format.codebook[:8]))),
        "QUANT_BITS": format.quant_bits,
        "QUANT_ZERO": format.quant_coding.zero,
        "QUANT_FLIP": format.quant_coding.flip,
        "GROUP": format.group,
        "SCALE_BITS": format.scale_bits,
        "SCALE_ZERO": format.scale_coding.zero,
        "SCALE_FLIP": format.scale_coding.flip,
        "HAS_MINIMUMS": bool(format.minimums),
        "HAS_FACTORS": bool(format.factors),
    }
