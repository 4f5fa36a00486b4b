"""Plans the GEMV kernel of `gguf.matmul`, which multiplies a few rows by a quantised matrix."""

import math

import jax
import numpy as np

from jaxattn._backends.common.stacking import Stacking
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.decode.fast_divmod import fast_divmod
from jaxattn._backends.cuda.quant_matmul import operands
from jaxattn._backends.cuda.quant_matmul.tiles import MAX_ROWS, Footprint, choose
from jaxattn._backends.cuda.runtime import handler
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Plan, Pointer
from jaxattn._problems import Arrays, Call, Shapes
from jaxattn._problems.quantized import ExpertMatmul, QuantizedMatmul
from jaxattn._quants.formats import Format

KERNEL = EntryPoint("quant_matmul/gemv.cu")


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    if isinstance(call.problem, ExpertMatmul):
        # Each row reads its matrix by itself. While few rows share an expert, that costs less than grouping them.
        rows = math.prod((*call.batch_shape(shapes), *shapes["experts"].shape[-2:]))
        most = math.prod(shapes["weights"].shape[:-2]) // 2
    else:
        rows, most = Stacking(call, shapes).rows, MAX_ROWS
    return f"the GEMV kernel takes up to {most} rows, not {rows}" if rows > most else operands.decline(shapes)


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    return operands.with_batch_folded(_multiply, call, arrays, target)


def _multiply(problem: QuantizedMatmul, arrays: Arrays, gpu: Gpu) -> jax.Array:
    x, out = arrays["x"], operands.result_of(arrays)
    x_addends = operands.float32_addends(problem.precision) if x.dtype == np.float32 else 1
    inputs = arrays | {
        "x": operands.as_addends(x.reshape(-1, 1, x.shape[-1]) if "experts" in arrays else x, x_addends, axis=1)
    }
    return handler.run(plan(problem.format, inputs, out, gpu), inputs, gpu)["out"]


def plan(format: Format, inputs: Shapes, out: jax.ShapeDtypeStruct, gpu: Gpu) -> Plan:
    x_count, x_addends, rows, in_features = inputs["x"].shape
    matmuls, has_experts = math.prod(out.shape[:2]) // rows, "experts" in inputs
    out_features = out.shape[-1]
    footprint = Footprint(format, x_addends, max_rows=1 if rows == 1 else MAX_ROWS)
    row_params = operands.row_params(format, in_features)
    tiles = choose(footprint, matmuls, out_features, row_params["steps"], gpu)
    ctas_per_matrix = math.ceil(out_features / tiles.features)
    constants = {
        **operands.format_constants(format),
        "Element": np.dtype(out.dtype),
        "MmaType": np.dtype(inputs["x"].dtype),
        "HAS_EXPERTS": has_experts,
        "X_ADDENDS": x_addends,
        "MAX_ROWS": footprint.max_rows,
        "ROW_TILES": tiles.row_tiles,
        "STAGE_STEPS": tiles.stage_steps,
        "PRODUCERS": tiles.producers,
        "K_WARPS": tiles.k_warps,
        "STAGES": tiles.stages,
        "BLOCKS_PER_SM": tiles.blocks_per_sm,
    }
    params = {
        **{name: Pointer(name) for name in ("x", "weights", "out")},
        "rows": rows,
        "out_features": out_features,
        **row_params,
        "ctas_per_matrix": ctas_per_matrix,
        "ids": Pointer("experts") if has_experts else None,
        "matrices": inputs["weights"].shape[0],
        "matmuls_per_x": fast_divmod(matmuls // x_count),
    }
    launch = KERNEL.launch(
        constants,
        params,
        blocks=matmuls * ctas_per_matrix,
        threads=32 * tiles.warps,
        shared_bytes=footprint.shared_bytes(tiles),
    )
    return Plan("quantized_matvec", inputs, {"out": out}, [launch])
