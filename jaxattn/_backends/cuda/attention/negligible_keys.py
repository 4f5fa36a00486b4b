"""Plans the skipping of keys whose bias is about `finfo.min`; see attention/prepass/negligible_keys.cuh."""

import dataclasses
import math

import jax
import numpy as np

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Pointer

_CHECK = EntryPoint("attention/prepass/check_negligible_keys.cu")
_CHECKED_KEYS = 16
_WARPS = 8
_VERDICTS = "negligible_keys"


@dataclasses.dataclass(frozen=True)
class NegligibleKeys:
    geometry: FlashGeometry
    block_kv: int

    @property
    def are_skipped(self) -> bool:
        """Whether the pre-pass looks for such blocks.

        Another mask or a `score_mod` could take away the ordinary key that outweighs them. The least float16 is too
        near to ordinary scores.
        """
        g = self.geometry
        if not g.options.bias_is_per_key or g.options.has_element_mask or g.problem.score_mod is not None:
            return False
        return g.inputs["bias"].dtype != np.float16 and g.kv_len > self.block_kv and self.block_kv % _CHECKED_KEYS == 0

    @property
    def verdicts(self) -> Pointer | None:
        """Where the check puts its results, or None if there is no check. Only the forward pass has one."""
        return Pointer(_VERDICTS) if self.are_skipped and "lse" not in self.geometry.inputs else None

    def scratch(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {_VERDICTS: jax.ShapeDtypeStruct((self._ctas, _WARPS), np.uint8)} if self.verdicts else {}

    def steps(self) -> list[Launch]:
        if not self.verdicts:
            return []
        g = self.geometry
        chunks = {name: math.prod(x.shape[2:]) * g.dtype.itemsize // 16 for name, x in g.inputs.items()}
        arrays = [{"data": g.optional(name), "chunks": chunks.get(name, 0)} for name in ("key", "key_pe", "value")]
        params = {"arrays": arrays, "bias": g.options.params()["bias"], "verdicts": self.verdicts, "kv_len": g.kv_len}
        constants = {"Element": g.dtype, "Bias": np.dtype(g.inputs["bias"].dtype), "BLOCK_KV": self.block_kv}
        return [_CHECK.launch(constants, params, blocks=self._ctas, threads=32 * _WARPS)]

    @property
    def _ctas(self) -> int:
        return self.geometry.batch * math.ceil(self.geometry.kv_len / _CHECKED_KEYS)
