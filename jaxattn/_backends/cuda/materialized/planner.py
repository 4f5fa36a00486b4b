"""Plans `attention_with_weights`. docs/weights-kernels.md describes the kernels."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends.common import score_options
from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.runtime import handler
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, Pointer, Zero
from jaxattn._problems import Arrays, Call, Mode, Scores, Shaped, Shapes, accumulator_dtype, primal

SOFTMAX = EntryPoint("materialized/softmax.cu")
_SCORE_GRADIENT = EntryPoint("materialized/softmax_backward.cu")
MATMUL = EntryPoint("materialized/matmul.cu")
_SUM = EntryPoint("materialized/sum.cu")

_MAX_PAIRS = 2**31 - 1
_SUM_THREADS = 256
_SUM_THREADS_PER_SM = 1024
_BIAS_DTYPES = ("float16", "bfloat16", "float32", "float64")


@dataclasses.dataclass(frozen=True)
class _Tiles:
    rows: int
    columns: int
    max_depth: int

    @property
    def threads(self) -> int:
        return 2 * self.rows  # A warp has 16 rows.


# By the element's size. The largest kernel of each, with two stages, stays under 99 KB of shared memory.
_TILES = {
    2: _Tiles(rows=128, columns=64, max_depth=128),
    4: _Tiles(rows=64, columns=64, max_depth=64),
    8: _Tiles(rows=64, columns=32, max_depth=32),
}
# A bias, a mask or the scale's gradient would spill from the 128 registers that a thread has in two blocks of 128 rows.
_ROOMY_TILES = _TILES | {2: _Tiles(rows=64, columns=64, max_depth=128)}


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    if (pairs := math.prod(call.batch_shape(shapes)) * shapes["query"].shape[-2]) > _MAX_PAIRS:
        return f"the kernels take up to {_MAX_PAIRS} heads in a batch, not {pairs}"
    return None


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    batch, gpu = call.batch_shape(arrays), target.cuda_gpu
    inputs = dict(arrays)
    if "bias" in inputs and inputs["bias"].dtype.name not in _BIAS_DTYPES:
        inputs["bias"] = inputs["bias"].astype(np.float32)  # It holds every 8-bit value.
    inputs |= {f"{name}s": jnp.broadcast_to(arrays[name], batch) for name in ("scale", "q_offset") if name in arrays}
    planner = _Planner(call, inputs, gpu)
    plan = planner.forward() if call.mode is Mode.FORWARD else planner.backward()
    outputs = handler.run(plan, inputs | jax.tree.map(jnp.asarray, planner.tables), gpu)
    if "d_bias" in outputs:
        outputs["d_bias"] = outputs["d_bias"].astype(arrays["bias"].dtype)
    return {name: outputs[name] for name in call.outputs}


class _Planner:
    """Builds one plan. A "pair" is a batch item and a query head; see materialized/array.cuh."""

    def __init__(self, call: Call, arrays: Shapes, gpu: Gpu) -> None:
        assert isinstance(call.problem, Scores)
        self._call, self._problem, self._arrays, self._gpu = call, call.problem, dict(arrays), gpu
        self._batch = call.batch_shape(arrays)
        self._q_len, self._heads, self._head_dim = arrays["query"].shape[-3:]
        self._kv_len, _, self._value_dim = arrays["value"].shape[-3:]
        self._pairs = math.prod(self._batch) * self._heads
        self._dtype = np.dtype(arrays["query"].dtype)
        self._real = accumulator_dtype(self._dtype)
        self._inputs: dict[str, Shaped] = {}
        self._outputs: dict[str, Shaped] = {}
        self.tables: dict[str, np.ndarray] = {}
        """Inputs of the plan beside the call's own."""

    def forward(self) -> Plan:
        self._add_output("out", (*self._batch, self._q_len, self._heads, self._value_dim), self._dtype)
        self._add_output("weights", (*self._batch, self._heads, self._q_len, self._kv_len), self._dtype)
        params = {name: self._array(name) for name in ("query", "key", "bias", "mask", "weights")}
        tiles = self._tiles(roomy="bias" in self._arrays or "mask" in self._arrays)
        softmax = self._over_rows(SOFTMAX, tiles, self._mask_constants(), params, width=self._head_dim, stages=1)
        return self._plan("weights_forward", [softmax, self._mix("out", "weights", "value")])

    def backward(self) -> Plan:
        wanted = self._call.outputs
        for name in wanted:
            self._add_output(name, self._arrays[primal(name)].shape, self._arrays[primal(name)].dtype)
        steps: list[Zero | Launch] = []
        # Adding the same number to all of a row's scores changes nothing.
        bias_matters = "d_bias" in wanted and self._arrays["bias"].shape[-1] > 1
        if bias_matters or not {"d_query", "d_key", "d_scale"}.isdisjoint(wanted):
            steps.append(self._score_gradient())
        for name, coefficients, vectors in (
            ("d_query", "d_scores", "key"),
            ("d_key", "d_scores", "query"),
            ("d_value", "weights", "d_out"),
        ):
            if name in wanted:
                steps.append(self._mix(name, coefficients, vectors))
        if "d_bias" in wanted:
            steps += self._sum("d_bias", "d_scores") if bias_matters else [Zero("d_bias")]
        if "d_scale" in wanted:
            steps += self._sum("d_scale", "scale_shares")
        return self._plan("weights_backward", steps)

    def _plan(self, name: str, steps: list[Zero | Launch]) -> Plan:
        needed = [step for step in steps if isinstance(step, Zero) or step.blocks]  # A width may be 0.
        return Plan(name, self._inputs, self._outputs, needed)

    # ------------------------------------------------------------ launches

    def _score_gradient(self) -> Launch:
        wants_scale, has_d_weights = "d_scale" in self._call.outputs, "d_weights" in self._arrays
        self._add_output("d_scores", (*self._batch, self._heads, self._q_len, self._kv_len), self._dtype)
        if wants_scale:
            self._add_output("scale_shares", (self._pairs, self._q_len, 1), self._real)
        names = ("query", "key", "value", "weights", "d_out", "d_weights", "d_scores")
        params = {name: self._array(name) for name in names} | {"scale_shares": self._pointer("scale_shares")}
        constants = {"HAS_D_WEIGHTS": has_d_weights, "WANTS_SCALE": wants_scale}
        tiles, stages = self._tiles(roomy=wants_scale), 1 + has_d_weights
        return self._over_rows(_SCORE_GRADIENT, tiles, constants, params, width=self._value_dim, stages=stages)

    def _over_rows(
        self,
        kernel: EntryPoint,
        tiles: _Tiles,
        constants: Constants,
        params: dict[str, Any],
        *,
        width: int,
        stages: int,
    ) -> Launch:
        depth = min(tiles.max_depth, 64 if width <= 64 else 128)
        operands_bytes = self._tile_bytes(tiles.rows + tiles.columns, depth)
        return kernel.launch(
            {**self._constants(tiles), "DEPTH": depth, **constants},
            params | {"scoring": self._scoring(scaled=True)},
            blocks=self._pairs * -(-self._q_len // tiles.rows),
            threads=tiles.threads,
            shared_bytes=operands_bytes + stages * self._tile_bytes(tiles.rows, tiles.columns),
        )

    def _mix(self, result: str, coefficients: str, vectors: str) -> Launch:
        tiles, per_key = self._tiles(), result in ("d_key", "d_value")
        target = self._array(result, by_pair=False)
        matrices, terms = self._terms(result)
        sides = (tiles.columns, tiles.rows) if per_key else (tiles.rows, tiles.columns)
        params = {
            "coefficients": self._array(coefficients),
            "vectors": self._array(vectors),
            "result": target,
            **{name: self._array(name) for name in ("bias", "mask")},
            "terms": terms,
            "scoring": self._scoring(scaled=coefficients == "d_scores"),
        }
        return MATMUL.launch(
            {**self._constants(tiles), **self._mask_constants(), "PER_KEY": per_key},
            params,
            blocks=matrices * -(-target["rows"] // tiles.rows) * -(-target["columns"] // tiles.columns),
            threads=tiles.threads,
            shared_bytes=self._tile_bytes(*sides) + self._tile_bytes(tiles.columns, tiles.columns),
        )

    def _sum(self, result: str, addends: str) -> list[Zero | Launch]:
        matrices, terms = self._terms(result)
        rows, columns = (1, 1) if result == "d_scale" else self._arrays[result].shape[-2:]
        size, summed_rows = matrices * rows * columns, self._q_len // rows
        count = terms["count"] * summed_rows
        parts = max(1, min(math.isqrt(count), self._gpu.sm_count * _SUM_THREADS_PER_SM // size))

        def launch(source: str, target: str, terms: dict[str, Any], **sizes: int) -> Launch:
            types = {"Addend": self._arrays[source].dtype, "Real": self._real, "Result": self._arrays[target].dtype}
            params = {"addends": Pointer(source), "result": Pointer(target), "terms": terms, **sizes}
            return _SUM.launch(types, params, blocks=-(-sizes["parts"] * size // _SUM_THREADS), threads=_SUM_THREADS)

        layout = {"matrices": matrices, "rows": rows, "summed_rows": summed_rows, "columns": columns}
        if parts == 1:
            return [launch(addends, result, terms, **layout, parts=1, addends_per_part=count)]
        partial = f"{result}_parts"
        self._add_output(partial, (parts, size), self._real)
        flat = {"matrices": 1, "rows": 1, "summed_rows": parts, "columns": size}
        return [
            launch(addends, partial, terms, **layout, parts=parts, addends_per_part=-(-count // parts)),
            launch(partial, result, {"pairs": None, "count": 1}, **flat, parts=1, addends_per_part=parts),
        ]

    def _tiles(self, *, roomy: bool = False) -> _Tiles:
        return (_ROOMY_TILES if roomy else _TILES)[self._dtype.itemsize]

    def _constants(self, tiles: _Tiles) -> Constants:
        return {
            "Element": self._dtype,
            "Real": self._real,
            "TRUE_FLOAT32": self._dtype == np.float32 and self._problem.precision == jax.lax.Precision.HIGHEST,
            **score_options.mask_constants(self._problem, self._arrays),
            "BLOCK_COLUMNS": tiles.columns,
        }

    def _mask_constants(self) -> Constants:
        bias = self._arrays.get("bias")
        return {
            "HAS_BIAS": bias is not None,
            "Bias": np.dtype(bias.dtype) if bias is not None else self._real,
            "HAS_MASK": "mask" in self._arrays,
        }

    def _tile_bytes(self, rows: int, columns: int) -> int:
        """Of a `Tile` in arch/sm80/tile.cuh."""
        return rows * (columns * self._dtype.itemsize + 16)

    # ------------------------------------------------------------ parameters

    def _scoring(self, *, scaled: bool) -> dict[str, Any]:
        offsets = {"q_offsets": self._pointer("q_offsets")}
        return {
            "mask": score_options.mask_params(self._problem, self._q_len, self._kv_len, offsets),
            "scales": self._pointer("scales") if scaled else None,
            "scale": (self._problem.scale or 0.0) if scaled else 1.0,
            "heads": self._heads,
        }

    def _array(self, name: str, *, by_pair: bool = True) -> dict[str, Any]:
        """`Array` of materialized/array.cuh."""
        if name not in self._arrays:
            return {"data": None, "numbers": None, "rows": 0, "interleaved": 0, "columns": 0}
        first, second, columns = self._arrays[name].shape[-3:]
        rows, interleaved = (first, second) if self._is_interleaved(name) else (second, 1)
        numbers = self._table(f"{name}_numbers", self._numbers(name)) if by_pair else None
        sizes = {"rows": rows, "interleaved": interleaved, "columns": columns}
        return {"data": self._pointer(name), "numbers": numbers, **sizes}

    def _terms(self, name: str) -> tuple[int, dict[str, Any]]:
        """How many matrices a result has, and its `Terms`."""
        numbers = self._numbers(name)
        matrices = int(numbers.max()) + 1
        pairs = self._table(f"{name}_terms", np.argsort(numbers, kind="stable"))
        return matrices, {"pairs": pairs, "count": self._pairs // matrices}

    def _numbers(self, name: str) -> np.ndarray:
        """Which of an array's matrices each pair has."""
        shape = self._arrays[name].shape
        batch, core = shape[: len(self._batch)], shape[len(self._batch) :]
        heads = core[1 if self._is_interleaved(name) else 0] if core else 1
        numbers = np.arange(math.prod(batch) * heads).reshape(*batch, heads, 1)
        return np.broadcast_to(numbers, (*self._batch, heads, self._heads // heads)).ravel()

    def _is_interleaved(self, name: str) -> bool:
        return primal(name) in ("query", "key", "value", "out")

    def _table(self, name: str, values: np.ndarray) -> Pointer | None:
        """None stands for 0, 1, 2 and so on."""
        if np.array_equal(values, np.arange(len(values))):
            return None
        self._arrays[name] = self.tables[name] = values.astype(np.int32)
        return self._pointer(name)

    def _pointer(self, name: str) -> Pointer | None:
        """None if the call has no such array. Only arrays that are pointed to become inputs of the plan."""
        if name not in self._arrays:
            return None
        if name not in self._outputs:
            self._inputs[name] = self._arrays[name]
        return Pointer(name)

    def _add_output(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        self._arrays[name] = self._outputs[name] = jax.ShapeDtypeStruct(shape, dtype)
