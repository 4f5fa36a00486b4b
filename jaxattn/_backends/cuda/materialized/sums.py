"""The launches of materialized/sum.cu, which reduces to the gradient of the bias or of the scale."""

import math
from typing import Any

import numpy as np

from jaxattn._backends.common.target import Gpu
from jaxattn._backends.cuda.materialized.buffers import Buffers
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Pointer

_KERNEL = EntryPoint("materialized/sum.cu")
_THREADS = 256
_THREADS_PER_SM = 1024


def launches(buffers: Buffers, result: str, addends: str, *, accumulator: np.dtype, gpu: Gpu) -> list[Launch]:
    """Sums `addends` into `result`. That takes two launches if the result has too few elements to fill the GPU."""
    matrices, heads = buffers.addend_heads(result)
    rows, columns = (1, 1) if result == "d_scale" else buffers.shapes[result].shape[-2:]
    size, summed_rows = matrices * rows * columns, buffers.shapes[addends].shape[-2] // rows
    count = heads["count"] * summed_rows
    splits = max(1, min(math.isqrt(count), gpu.sm_count * _THREADS_PER_SM // size))

    def launch(source: str, target: str, heads: dict[str, Any], **sizes: int) -> Launch:
        types = {"Addend": buffers.shapes[source].dtype, "Real": accumulator, "Result": buffers.shapes[target].dtype}
        params = {"addends": Pointer(source), "result": Pointer(target), "addend_heads": heads, **sizes}
        return _KERNEL.launch(types, params, blocks=-(-sizes["splits"] * size // _THREADS), threads=_THREADS)

    layout = {"matrices": matrices, "rows": rows, "summed_rows": summed_rows, "columns": columns}
    if splits == 1:
        return [launch(addends, result, heads, **layout, splits=1, addends_per_split=count)]
    partials = f"{result}_partials"
    buffers.add_output(partials, (splits, size), accumulator)
    flat = {"matrices": 1, "rows": 1, "summed_rows": splits, "columns": size}
    return [
        launch(addends, partials, heads, **layout, splits=splits, addends_per_split=-(-count // splits)),
        launch(partials, result, {"flat_heads": None, "count": 1}, **flat, splits=1, addends_per_split=splits),
    ]
