"""Turns a kernel's constants and parameters into a step of a plan."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxattn._backends import structs
from jaxattn._backends.cuda import sources
from jaxattn._plan import Kernel, Launch

Constants = Mapping[str, bool | int | np.dtype | str]
"""A dtype defines a type. A string is generated source, whose name is only a label."""

_C_TYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "float",
    "float64": "double",
    "int32": "int",
    "int64": "i64",
}


@dataclasses.dataclass(frozen=True)
class EntryPoint:
    """A `__global__` function whose only argument is the struct named `params`."""

    source: str
    name: str
    params: str = "Params"

    @property
    def layout(self) -> structs.Layout:
        return structs.layout("\n".join(sources.with_includes(self.source).values()), self.params)

    def launch(
        self,
        constants: Constants,
        params: Mapping[str, Any],
        *,
        blocks: int,
        threads: int,
        shared_bytes: int = 0,
        blocks_per_sm: int = 0,
    ) -> Launch:
        """The source sees `constants`, `THREADS` and `SHARED_BYTES` as `constexpr` values."""
        layout = self.layout
        definitions = {**constants, "THREADS": threads, "SHARED_BYTES": shared_bytes}
        prelude = '#pragma once\n#include "ptx/base.cuh"\n'
        prelude += "".join(_define(*item) for item in definitions.items())
        kernel = Kernel(self.source, self.name, prelude, layout.assertions())
        return Launch(kernel, layout.pack(params), blocks, threads, shared_bytes, blocks_per_sm)


def _define(name: str, value: bool | int | np.dtype | str) -> str:
    if isinstance(value, str):
        return f"// {name}\n{value}\n"
    if isinstance(value, np.dtype):
        return f"using {name} = {_C_TYPES[value.name]};\n"
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};\n"
    return f"constexpr int {name} = {value:d};\n"
