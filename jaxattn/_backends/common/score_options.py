"""A call's score options as the constants and parameters of attention/mask.cuh and attention/scores.cuh."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxattn._backends.common.constants import Constants
from jaxattn._mods import emit
from jaxattn._plan import Pointer
from jaxattn._problems import Attention, Scores, Shapes

PACKED_BIASES = ("bias_by_query", "bias_by_key")
"""The copies of a bias that attention/packed_bias.cuh reads, with queries as their rows and with keys."""

_MODIFIERS = ("score_mod", "mask_mod")
_CAPTURED_SLOTS = 16
# A static scale in this range is folded into the exponent's multiply-add, and Hopper's backward pass divides by it.
_FOLDED_SCALES = (1e-12, 1e12)
_LARGEST_FOLDED_CAP = 2**16
_L2_BIAS_BYTES, _CACHE_LINE_BYTES = 16 << 20, 128


def broadcast_operands(problem: Attention) -> tuple[str, ...]:
    """The operands that may be large, and so are never broadcast over the batch."""
    return ("bias", "mask", "block_mask", *problem.captured)


def has_unbounded_scores(problem: Attention, inputs: Shapes) -> bool:
    """Whether an option can make scores so large that the kernels must subtract before they scale."""
    return "bias" in inputs or problem.score_mod is not None or (problem.soft_cap or 0) > _LARGEST_FOLDED_CAP


def decline(problem: Attention) -> str | None:
    """The reason why no kernel can run the call's modifiers, or None."""
    if (count := len(problem.captured)) > _CAPTURED_SLOTS:
        return f"the kernels take modifiers that capture up to {_CAPTURED_SLOTS} arrays, not {count}"
    for name in _MODIFIERS:
        try:
            _modifier_code(problem, name)
        except emit.Unsupported as error:
            return f"{name} uses what no kernel can do: {error}"
    return None


def _modifier_code(problem: Attention, name: str) -> emit.Code | None:
    if name == "score_mod":
        return emit.score_mod_code(problem.score_mod, 0) if problem.score_mod else None
    modifier = problem.mask_mod
    return emit.mask_mod_code(modifier, len(problem.captured) - len(modifier.captured)) if modifier else None


def mask_constants(problem: Scores, inputs: Shapes) -> Constants:
    left, right = problem.window
    has_lengths = "q_lengths" in inputs or "kv_lengths" in inputs
    bounds = {"HAS_LEFT_BOUND": left is not None, "HAS_RIGHT_BOUND": right is not None}
    return bounds | {"HAS_TRACED_WINDOW": "window_sides" in inputs, "HAS_LENGTHS": has_lengths}


def mask_params(problem: Scores, q_len: int, kv_len: int, per_sequence: Mapping[str, Pointer | None]) -> dict[str, Any]:
    """The fields of `MaskParams`. `per_sequence` may hold any of its pointers."""
    left, right = problem.window
    sizes = {
        "q_offset": problem.q_offset or 0,
        "q_len": q_len,
        "kv_len": kv_len,
        "left": left or 0,
        "right": right or 0,
    }
    return {**dict.fromkeys(("q_offsets", "q_lengths", "kv_lengths", "window_sides")), **per_sequence, **sizes}


@dataclasses.dataclass(frozen=True)
class ScoreOptions:
    """Everything in a call that changes or hides a score.

    The inputs have one batch axis, which only `broadcast_operands` may broadcast.
    """

    problem: Attention
    inputs: Shapes
    q_len: int
    kv_len: int
    heads: int
    has_repair_flag: bool = False
    """Whether the kernel's pre-pass clears the flag of attention/repair/flag.cuh."""

    @property
    def has_lengths(self) -> bool:
        return "q_lengths" in self.inputs or "kv_lengths" in self.inputs

    @property
    def has_element_mask(self) -> bool:
        """Whether the kernels must test each pair in a partial block."""
        return not {"mask", "block_mask", "q_segments"}.isdisjoint(self.inputs) or self.problem.mask_mod is not None

    @property
    def mask_is_per_key(self) -> bool:
        """Whether the call has a dense mask that is the same for all queries."""
        return "mask" in self.inputs and self.inputs["mask"].shape[2] == 1

    @property
    def bias_is_per_key(self) -> bool:
        """Whether the call has a bias that is the same for all queries."""
        return "bias" in self.inputs and self.inputs["bias"].shape[2] == 1

    @property
    def has_prepass(self) -> bool:
        """Whether the call has a mask, block_mask, bias, segment ids or mask_mod, whose blocks must be classified."""
        return self.has_element_mask or "bias" in self.inputs

    @property
    def has_unbounded_scores(self) -> bool:
        return has_unbounded_scores(self.problem, self.inputs)

    @property
    def writes_lse_lo(self) -> bool:
        """Whether to save the rounding error of the lse. Backward kernels read it only for unbounded scores."""
        return self.has_unbounded_scores or self.problem.is_merged

    @property
    def scales_first(self) -> bool:
        """Whether the scale is traced or extreme, so that it multiplies q·k and is not folded into the exponent."""
        return self.problem.scale is None or not _FOLDED_SCALES[0] <= self.problem.scale <= _FOLDED_SCALES[1]

    @property
    def has_slope(self) -> bool:
        """Whether an option applies a function to the scaled q·k, so that dS must be multiplied by its derivative."""
        return self.problem.soft_cap is not None or self.problem.score_mod is not None

    @property
    def transforms_qk(self) -> bool:
        """Whether the kernels compute each score from q·k, where they would otherwise fold the scale into exp2."""
        return self.has_slope or self.has_unbounded_scores or self.scales_first

    @property
    def is_plain_softmax(self) -> bool:
        """Whether the probabilities are just `exp(scale * q·k - lse)`, without dropout."""
        return not (self.transforms_qk or self.problem.dropout_rate)

    @property
    def bias_bytes(self) -> int:
        """The size of one element of the bias, or 0 without a bias."""
        return np.dtype(self.inputs["bias"].dtype).itemsize if "bias" in self.inputs else 0

    @property
    def mask_varies_by_batch(self) -> bool:
        mod = self.problem.mask_mod
        arrays = ["bias", "mask", "block_mask", "q_segments", "q_offset", "window_sides", "q_lengths", "kv_lengths"]
        arrays += ["kv_offset", *mod.captured] if mod else []
        return self._mask_mod_reads("batch") or any(self.inputs[n].shape[0] > 1 for n in arrays if n in self.inputs)

    @property
    def mask_varies_by_head(self) -> bool:
        tensors = [self.inputs[name] for name in ("bias", "mask", "block_mask") if name in self.inputs]
        return self._mask_mod_reads("head") or any(x.shape[1] > 1 for x in tensors)

    @property
    def bias_stays_in_l2(self) -> bool:
        """Whether the call has a bias with a value for each pair, and that is small enough to stay in L2."""
        shape = self.inputs["bias"].shape if "bias" in self.inputs else (1, 1)
        return min(shape[-2:]) > 1 and math.prod(shape) * self.bias_bytes <= _L2_BIAS_BYTES

    @property
    def shares_bias_across_batch(self) -> bool:
        """Whether it pays to work on one head of all sequences together, so that their bias is read once.

        That parts neighbouring heads, whose cache lines are then read twice unless each head has whole lines.
        """
        bias, query = self.inputs.get("bias"), self.inputs["query"]
        if self.bias_stays_in_l2 and query.shape[-1] * np.dtype(query.dtype).itemsize % _CACHE_LINE_BYTES:
            return False
        return bias is not None and bias.shape[0] == 1 and min(bias.shape[1:]) > 1

    def constants(self) -> Constants:
        problem, inputs = self.problem, self.inputs
        is_batched = sum((inputs[name].shape[0] > 1) << slot for slot, name in enumerate(problem.captured))
        table_q, table_kv = problem.block_size or (1, 1)
        return {
            **mask_constants(problem, inputs),
            "HAS_PREPASS": self.has_prepass,
            "HAS_BIAS": "bias" in inputs,
            "Bias": np.dtype(inputs["bias"].dtype if "bias" in inputs else np.float32),
            "BIAS_IS_PER_KEY": self.bias_is_per_key,
            "BIAS_IS_PACKED": any(name in inputs for name in PACKED_BIASES),
            "HAS_MASK": "mask" in inputs,
            "MASK_IS_PER_KEY": self.mask_is_per_key,
            "HAS_BLOCK_MASK": "block_mask" in inputs,
            "TABLE_Q": table_q,
            "TABLE_KV": table_kv,
            "HAS_KV_OFFSET": "kv_offset" in inputs,
            "HAS_SEGMENTS": "q_segments" in inputs,
            "Segment": np.dtype(inputs["q_segments"].dtype if "q_segments" in inputs else np.int32),
            "TRANSFORMS_QK": self.transforms_qk,
            "HAS_SLOPE": self.has_slope,
            "SCALES_FIRST": self.scales_first,
            "HAS_UNBOUNDED_SCORES": self.has_unbounded_scores,
            "WRITES_LSE_LO": self.writes_lse_lo,
            "WRITES_MAX_LOGIT": problem.returns_max_logit,
            "HAS_SOFT_CAP": problem.soft_cap is not None,
            "HAS_SINKS": "sinks" in inputs,
            "HAS_DROPOUT": problem.dropout_rate > 0,
            "BROADCASTS_DROPOUT": problem.dropout_broadcast,
            "HAS_SCORE_MOD": problem.score_mod is not None,
            "HAS_MASK_MOD": problem.mask_mod is not None,
            "CAPTURED_PER_BATCH": is_batched,
            **{name: code.text for name in _MODIFIERS if (code := _modifier_code(problem, name))},
        }

    def mask_mod_bounds(self) -> Constants:
        """The mask_mod's code in interval arithmetic, which the pre-pass needs beside `constants`."""
        code = _modifier_code(self.problem, "mask_mod")
        return {"mask_mod_bounds": code.bounds} if code else {}

    def mask_params(self) -> dict[str, Any]:
        others = {name: self._pointer(name) for name in ("q_lengths", "kv_lengths", "window_sides")}
        return mask_params(self.problem, self.q_len, self.kv_len, {"q_offsets": self._pointer("q_offset"), **others})

    def params(self) -> dict[str, Any]:
        """The fields of `ScoreParams`, in attention/score_params.cuh."""
        problem = self.problem
        scale, cap, rate = problem.scale or 0.0, problem.soft_cap, problem.dropout_rate
        unit = cap if cap and not self.has_unbounded_scores else 1.0 if self.transforms_qk else scale
        slots = [*problem.captured, *[""] * _CAPTURED_SLOTS][:_CAPTURED_SLOTS]
        return {
            "mask": self.mask_params(),
            "bias": self._broadcast_tensor("bias"),
            "packed_bias": list(map(self._broadcast_tensor, PACKED_BIASES)),
            "keep": self._broadcast_tensor("mask"),
            "block_table": self._broadcast_tensor("block_mask"),
            **{name: self._pointer(name) for name in ("q_segments", "kv_segments", "sinks")},
            **{name: self._pointer(name) for name in ("batch_index", "head_index")},
            "kv_offsets": self._pointer("kv_offset"),
            "scales": self._pointer("scale"),
            "dropout_seeds": self._pointer("dropout_seed"),
            "captured": [self.batched_array(name) for name in slots],
            "repair_flag": Pointer("repair_flag") if self.has_repair_flag and self.has_prepass else None,
            "max_logits": Pointer("max_logit") if problem.returns_max_logit else None,
            "heads": self.heads,
            "scale": scale,
            "soft_cap": cap or 0.0,
            "inverse_soft_cap": 1 / cap if cap else 0.0,
            "unit": unit,
            "unit_log2": unit * math.log2(math.e),
            "dropout_threshold": min(round(rate * 2**32), 2**32 - 1),
            "dropout_gain": 1 / (1 - rate),
        }

    def _mask_mod_reads(self, argument: str) -> bool:
        code = _modifier_code(self.problem, "mask_mod")
        return code is not None and argument in code.reads

    def _pointer(self, name: str) -> Pointer | None:
        return Pointer(name) if name in self.inputs else None

    def batched_array(self, name: str) -> dict[str, Any]:
        """An input as the fields of a `BatchedArray`, whose data is null if the call has no such input."""
        batch, *core = self.inputs[name].shape if name in self.inputs else (1,)
        stride = math.prod(core) if batch > 1 else 0
        indices = self._pointer("bias_indices" if name in PACKED_BIASES else f"{name}_indices")
        return {"data": self._pointer(name), "indices": indices, "stride": stride}

    def _broadcast_tensor(self, name: str) -> dict[str, Any]:
        heads, rows, columns = self.inputs[name].shape[1:] if name in self.inputs else (0, 0, 0)
        return {"array": self.batched_array(name), "heads": heads, "rows": rows, "columns": columns}
