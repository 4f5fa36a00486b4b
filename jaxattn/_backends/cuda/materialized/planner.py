"""Plans `attention_with_weights`.

The forward pass writes P with softmax.cu and computes P V with matmul.cu. The backward pass writes dS with
softmax_backward.cu, then launches matmul.cu for each wanted one of dQ, dK and dV, and sum.cu for the gradients of the
bias and the scale.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends.common import score_options
from jaxattn._backends.common.constants import Constants
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.materialized import sums
from jaxattn._backends.cuda.materialized.buffers import Buffers
from jaxattn._backends.cuda.materialized.tiles import Tiles, choose, tile_bytes
from jaxattn._backends.cuda.runtime import handler
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Plan, Zero
from jaxattn._problems import Arrays, Call, Mode, Scores, Shapes, accumulator_dtype, primal

SOFTMAX = EntryPoint("materialized/softmax.cu")
_SOFTMAX_BACKWARD = EntryPoint("materialized/softmax_backward.cu")
MATMUL = EntryPoint("materialized/matmul.cu")

_MAX_FLAT_HEADS = 2**31 - 1
_BIAS_DTYPES = ("float16", "bfloat16", "float32", "float64")


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    if (flat_heads := math.prod(call.batch_shape(shapes)) * shapes["query"].shape[-2]) > _MAX_FLAT_HEADS:
        return f"the kernels take up to {_MAX_FLAT_HEADS} heads in a batch, not {flat_heads}"
    return None


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    batch, gpu = call.batch_shape(arrays), target.cuda_gpu
    inputs = dict(arrays)
    if "bias" in inputs and inputs["bias"].dtype.name not in _BIAS_DTYPES:
        inputs["bias"] = inputs["bias"].astype(np.float32)  # float32 holds every 8-bit value exactly.
    inputs |= {f"{name}s": jnp.broadcast_to(arrays[name], batch) for name in ("scale", "q_offset") if name in arrays}
    planner = _Planner(call, inputs, gpu)
    plan = planner.forward() if call.mode is Mode.FORWARD else planner.backward()
    outputs = handler.run(plan, inputs | jax.tree.map(jnp.asarray, planner.buffers.tables), gpu)
    if "d_bias" in outputs:
        outputs["d_bias"] = outputs["d_bias"].astype(arrays["bias"].dtype)
    return {name: outputs[name] for name in call.outputs}


class _Planner:
    """Builds one plan."""

    def __init__(self, call: Call, arrays: Shapes, gpu: Gpu) -> None:
        assert isinstance(call.problem, Scores)
        self._call, self._problem, self._arrays, self._gpu = call, call.problem, arrays, gpu
        self._batch = call.batch_shape(arrays)
        self._q_len, self._heads, self._head_dim = arrays["query"].shape[-3:]
        self._kv_len, _, self._value_dim = arrays["value"].shape[-3:]
        self._flat_heads = math.prod(self._batch) * self._heads
        self._dtype = np.dtype(arrays["query"].dtype)
        self._real = accumulator_dtype(self._dtype)
        self.buffers = Buffers(arrays, self._batch, self._heads)

    def forward(self) -> Plan:
        self.buffers.add_output("out", (*self._batch, self._q_len, self._heads, self._value_dim), self._dtype)
        self.buffers.add_output("weights", (*self._batch, self._heads, self._q_len, self._kv_len), self._dtype)
        params = {name: self.buffers.array(name) for name in ("query", "key", "bias", "mask", "weights")}
        tiles = choose(self._dtype, needs_more_registers="bias" in self._arrays or "mask" in self._arrays)
        softmax = self._two_pass_launch(
            SOFTMAX, tiles, self._mask_constants(), params, head_dim=self._head_dim, staging_tiles=1
        )
        return self._plan("weights_forward", [softmax, self._matmul("out", "weights", "value")])

    def backward(self) -> Plan:
        wanted = self._call.outputs
        for name in wanted:
            self.buffers.add_output(name, self._arrays[primal(name)].shape, self._arrays[primal(name)].dtype)
        steps: list[Zero | Launch] = []
        # A bias that is constant along the keys does not change the softmax, so its gradient is zero.
        bias_matters = "d_bias" in wanted and self._arrays["bias"].shape[-1] > 1
        if bias_matters or not {"d_query", "d_key", "d_scale"}.isdisjoint(wanted):
            steps.append(self._softmax_backward())
        for name, coefficients, vectors in (
            ("d_query", "d_scores", "key"),
            ("d_key", "d_scores", "query"),
            ("d_value", "weights", "d_out"),
        ):
            if name in wanted:
                steps.append(self._matmul(name, coefficients, vectors))
        reduce = functools.partial(sums.launches, self.buffers, accumulator=self._real, gpu=self._gpu)
        if "d_bias" in wanted:
            steps += reduce("d_bias", "d_scores") if bias_matters else [Zero("d_bias")]
        if "d_scale" in wanted:
            steps += reduce("d_scale", "d_scale_per_row")
        return self._plan("weights_backward", steps)

    def _plan(self, name: str, steps: list[Zero | Launch]) -> Plan:
        needed = [step for step in steps if isinstance(step, Zero) or step.blocks]  # A head dim may be 0.
        return Plan(name, self.buffers.inputs, self.buffers.outputs, needed)

    # ------------------------------------------------------------ launches

    def _softmax_backward(self) -> Launch:
        wants_scale, has_d_weights = "d_scale" in self._call.outputs, "d_weights" in self._arrays
        self.buffers.add_output("d_scores", (*self._batch, self._heads, self._q_len, self._kv_len), self._dtype)
        if wants_scale:
            self.buffers.add_output("d_scale_per_row", (self._flat_heads, self._q_len, 1), self._real)
        names = ("query", "key", "value", "weights", "d_out", "d_weights", "d_scores")
        params: dict[str, Any] = {name: self.buffers.array(name) for name in names}
        params["d_scale_per_row"] = self.buffers.pointer("d_scale_per_row")
        constants = {"HAS_D_WEIGHTS": has_d_weights, "WANTS_SCALE": wants_scale}
        tiles, staging_tiles = choose(self._dtype, needs_more_registers=wants_scale), 1 + has_d_weights
        return self._two_pass_launch(
            _SOFTMAX_BACKWARD, tiles, constants, params, head_dim=self._value_dim, staging_tiles=staging_tiles
        )

    def _two_pass_launch(
        self,
        kernel: EntryPoint,
        tiles: Tiles,
        constants: Constants,
        params: dict[str, Any],
        *,
        head_dim: int,
        staging_tiles: int,
    ) -> Launch:
        """Launches a kernel of materialized/rows.cuh, whose GEMM sums over `head_dim` columns."""
        depth = tiles.depth(head_dim)
        operands_bytes = tile_bytes(tiles.rows + tiles.columns, depth, self._dtype)
        return kernel.launch(
            {**self._constants(tiles), "DEPTH": depth, **constants},
            params | {"options": self._score_options(scaled=True)},
            blocks=self._flat_heads * -(-self._q_len // tiles.rows),
            threads=tiles.threads,
            shared_bytes=operands_bytes + staging_tiles * tile_bytes(tiles.rows, tiles.columns, self._dtype),
        )

    def _matmul(self, result: str, coefficients: str, vectors: str) -> Launch:
        tiles, per_key = choose(self._dtype), result in ("d_key", "d_value")
        target = self.buffers.array(result, by_flat_head=False)
        matrices, addend_heads = self.buffers.addend_heads(result)
        sides = (tiles.columns, tiles.rows) if per_key else (tiles.rows, tiles.columns)
        params = {
            "coefficients": self.buffers.array(coefficients),
            "vectors": self.buffers.array(vectors),
            "result": target,
            **{name: self.buffers.array(name) for name in ("bias", "mask")},
            "addend_heads": addend_heads,
            "options": self._score_options(scaled=coefficients == "d_scores"),
        }
        return MATMUL.launch(
            {**self._constants(tiles), **self._mask_constants(), "PER_KEY": per_key},
            params,
            blocks=matrices * -(-target["rows"] // tiles.rows) * -(-target["columns"] // tiles.columns),
            threads=tiles.threads,
            shared_bytes=tile_bytes(*sides, self._dtype) + tile_bytes(tiles.columns, tiles.columns, self._dtype),
        )

    # ------------------------------------------------------------ constants and parameters

    def _constants(self, tiles: Tiles) -> Constants:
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

    def _score_options(self, *, scaled: bool) -> dict[str, Any]:
        """Fills `ScoreOptions` of materialized/score_options.cuh. Unless `scaled`, the scale is 1."""
        offsets = {"q_offsets": self.buffers.pointer("q_offsets")}
        return {
            "mask": score_options.mask_params(self._problem, self._q_len, self._kv_len, offsets),
            "scales": self.buffers.pointer("scales") if scaled else None,
            "scale": (self._problem.scale or 0.0) if scaled else 1.0,
            "heads": self._heads,
        }
