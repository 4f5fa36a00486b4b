"""Plans a quantised GEMM, with or without experts, around the tiles that an architecture chooses."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxattn._backends.common.target import Gpu, LeftToXla, Target
from jaxattn._backends.cuda.decode.fast_divmod import fast_divmod
from jaxattn._backends.cuda.quant_matmul import operands
from jaxattn._backends.cuda.quant_matmul.gemm.tiles import Shape, Tiles
from jaxattn._backends.cuda.runtime import handler
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, Pointer, Zero
from jaxattn._problems import Arrays, Call, Shapes
from jaxattn._problems.quantized import ExpertMatmul, QuantizedMatmul

GROUP_ROWS = EntryPoint("quant_matmul/gemm/group_rows.cu")
_GROUP_WARPS = 16
_MAX_EXPERTS = 2**14  # Each has a counter in shared memory.
_MAX_ROWS = 2**30
_MAX_RESULTS = 2**36  # This keeps the number of tiles within 32 bits.

Chooser = Callable[[Shape, Gpu], Tiles]


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    rows = math.prod(call.batch_shape(shapes))
    if isinstance(call.problem, ExpertMatmul):
        rows *= math.prod(shapes["experts"].shape[-2:])
        if (experts := math.prod(shapes["weights"].shape[:-2])) > _MAX_EXPERTS:
            return LeftToXla(f"the kernels take up to {_MAX_EXPERTS} experts, not {experts}")
    if rows > _MAX_ROWS or rows * shapes["weights"].shape[-2] > _MAX_RESULTS:
        return LeftToXla(f"the kernels take up to {_MAX_ROWS} rows and {_MAX_RESULTS} results")
    return operands.decline(shapes)


def run(choose: Chooser, call: Call, arrays: Arrays, target: Target) -> Arrays:
    return operands.with_batch_folded(functools.partial(_multiply, choose), call, arrays, target)


def _multiply(choose: Chooser, problem: QuantizedMatmul, arrays: Arrays, gpu: Gpu) -> jax.Array:
    x, (matrices, out_features, _) = arrays["x"], arrays["weights"].shape
    is_precise = x.dtype == np.float32 or problem.precision == lax.Precision.HIGHEST
    w_addends = operands.float32_addends(problem.precision) if is_precise else 1
    x_addends = min(w_addends, {"bfloat16": 1, "float16": 2, "float32": 3}[x.dtype.name])
    inputs = arrays | {"x": operands.as_addends(x.reshape(-1, x.shape[-1]), x_addends, axis=0)}
    out = operands.result_of(arrays)
    shape = Shape(
        format=problem.format,
        matrices=matrices,
        rows=math.prod(out.shape[:2]),
        out_features=out_features,
        in_features=x.shape[-1],
        x_addends=x_addends,
        w_addends=w_addends,
        is_float16=inputs["x"].dtype == np.float16,
        is_grouped="experts" in arrays,
    )
    return handler.run(_plan(shape, choose(shape, gpu), inputs, out, gpu), inputs, gpu)["out"]


def _plan(shape: Shape, tiles: Tiles, inputs: Shapes, out: jax.ShapeDtypeStruct, gpu: Gpu) -> Plan:
    blocks, (_, share) = tiles.blocks_per_sm * gpu.sm_count, tiles.schedule(shape, gpu)
    scratch: dict[str, tuple[tuple[int, ...], Any]] = {}
    if shape.is_grouped:
        most_x_tiles = min(shape.rows // tiles.x_rows + shape.matrices, shape.rows)
        scratch["order"] = (shape.rows,), np.int32
        scratch["x_tiles"] = (most_x_tiles, 4), np.int32
        scratch["x_tile_count"] = (1,), np.int32
    if shape.is_grouped or share:
        scratch["partials"] = (blocks, tiles.w_rows * tiles.x_rows), np.float32
        scratch["arrivals"] = (blocks, tiles.w_rows // 16), np.uint32
    outputs = {"out": out} | {name: jax.ShapeDtypeStruct(*spec) for name, spec in scratch.items()}

    constants = {
        **operands.format_constants(shape.format),
        "Element": np.dtype(out.dtype),
        "MmaType": np.dtype(inputs["x"].dtype),
        "X_ADDENDS": shape.x_addends,
        "W_ADDENDS": shape.w_addends,
        "IS_GROUPED": shape.is_grouped,
        "HAS_EVEN_FEATURES": shape.out_features % 2 == 0,
        **{name.upper(): value for name, value in dataclasses.asdict(tiles).items()},
    }
    row_params, x_rows = operands.row_params(shape.format, shape.in_features), inputs["x"].shape[1]
    gemm = {
        **dict.fromkeys(("partials", "arrivals", "order", "x_tiles", "x_tile_count")),
        **{name: Pointer(name) for name in ("x", "weights", *outputs)},
        **row_params,
        "min_share": shape.min_share,
        "max_share": shape.max_share if "arrivals" in outputs else 0,
        "rows_per_x": fast_divmod(shape.rows // x_rows),
        "addend_chunks": x_rows * row_params["x_chunks"],
        "matrices": shape.matrices,
        "matrix_rows": shape.rows // shape.matrices,
        "out_features": shape.out_features,
    }
    steps: list[Zero | Launch] = [tiles.launch(shape, constants, gemm, blocks)]
    if "arrivals" in outputs:
        steps.insert(0, _group_rows(shape, tiles, outputs, gpu) if shape.is_grouped else Zero("arrivals"))
    return Plan("quantized_matmul", inputs, outputs, steps)


def _group_rows(shape: Shape, tiles: Tiles, outputs: Shapes, gpu: Gpu) -> Launch:
    params = {
        **{name: Pointer(name) for name in ("order", "x_tiles", "x_tile_count", "arrivals", "out")},
        "ids": Pointer("experts"),
        "row_bytes": shape.out_features * np.dtype(outputs["out"].dtype).itemsize,
        "rows": shape.rows,
        "experts": shape.matrices,
        "tile_rows": tiles.x_rows,
        "arrival_count": math.prod(outputs["arrivals"].shape),
    }
    # The CTAs beyond the experts only write zeros.
    blocks = max(shape.matrices, min(math.ceil(shape.rows / _GROUP_WARPS), gpu.sm_count))
    counters = _GROUP_WARPS + (1024 if shape.matrices <= 1024 else _MAX_EXPERTS)
    return GROUP_ROWS.launch({}, params, blocks=blocks, threads=32 * _GROUP_WARPS, shared_bytes=4 * counters)
