"""Turns a kernel's constants and parameters into a step of a plan."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxattn._backends.common import structs
from jaxattn._backends.common.constants import Constants, type_alias
from jaxattn._backends.cuda.runtime import sources
from jaxattn._plan import Kernel, Launch


@dataclasses.dataclass(frozen=True)
class EntryPoint:
    """A `__global__` function whose only argument is a struct named `Params`."""

    source: str
    """The path of the kernel's source within `kernels_cuda`."""

    @property
    def name(self) -> str:
        """The function's name follows from its path, so a profile says where each kernel is."""
        return f"jaxattn_{self.source.removesuffix('.cu').replace('/', '_')}"

    @property
    def layout(self) -> structs.Layout:
        return structs.layout("\n".join(sources.with_includes(self.source).values()), "Params")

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
        """Makes a plan's step that launches this kernel on `blocks` CTAs, with `params` as the fields of `Params`.

        The source sees `constants`, `THREADS` and `SHARED_BYTES` as `constexpr` values in "constants.cuh".
        """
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
        return type_alias(name, value)
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};\n"
    return f"constexpr int {name} = {value:d};\n"
