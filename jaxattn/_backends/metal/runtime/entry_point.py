"""Turns a kernel's constants and parameters into a step of a plan.

Metal binds each buffer to an argument of its own, where CUDA has addresses in the parameter struct. So the `[[kernel]]`
function is generated: it takes the struct's bytes as buffer 0 and the plan's n-th pointer as buffer n + 1, rebuilds the
struct from them and calls the source's `run`. The compiler sees which pointers are null, and drops their code. One more
word follows the struct in buffer 0: the index of the launch's first threadgroup, for a grid that is launched in parts.
"""

import dataclasses
import functools
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxattn._backends.common import structs
from jaxattn._backends.common.constants import Constants, type_alias
from jaxattn._backends.metal.runtime import sources
from jaxattn._plan import Kernel, Launch, Params

MAX_BUFFERS = 30
"""The most buffers that a kernel can take besides its parameters."""

# macOS ends a command buffer after about five seconds. The smallest M1 would take half a second over this many
# multiplications at a tenth of its peak. No Mac has timed that.
_MAX_PART_WORK = 2**36
_MIN_PART_THREADGROUPS = 8  # The smallest GPUs run about this many at once, so fewer would end no sooner.
_FIRST_THREADGROUP = struct.Struct("<I")

_POSITION_ARGUMENTS = (
    "uint threadgroup_index [[threadgroup_position_in_grid]]",
    "uint simd_group [[simdgroup_index_in_threadgroup]]",
    "uint lane [[thread_index_in_simdgroup]]",
)


def function_name(name: str) -> str:
    """What a profile calls the kernel in `<name>.metal`."""
    return f"jaxattn_metal_{name.replace('/', '_')}"


def launch(
    name: str,
    constants: Constants,
    params: Mapping[str, Any],
    *,
    threadgroups: int,
    threads: int,
    shared_bytes: int = 0,
) -> Launch:
    """Makes a step that runs `<name>.metal`, which sees `constants`, `THREADS` and `SHARED_BYTES`."""
    source, entry = f"{name}.metal", function_name(name)
    layout = _layout(source)
    packed = layout.pack(params)
    definitions = {**constants, "THREADS": threads, "SHARED_BYTES": shared_bytes}
    prelude = '#include "common/base.h"\n' + "".join(_define(*item) for item in definitions.items())
    kernel = Kernel(source, entry, prelude, _kernel_function(entry, layout, packed, threads, shared_bytes > 0))
    packed = dataclasses.replace(packed, data=packed.data + _FIRST_THREADGROUP.pack(0))
    return Launch(kernel, packed, threadgroups, threads, shared_bytes)


def in_parts(whole: Launch, work: int) -> list[Launch]:
    """Divides a grid into launches of bounded work, which the handler puts into separate command buffers.

    `work` is the most multiplications that one threadgroup does.
    """
    size = max(_MAX_PART_WORK // work, _MIN_PART_THREADGROUPS)

    def part(first: int) -> Launch:
        data = whole.params.data[: -_FIRST_THREADGROUP.size] + _FIRST_THREADGROUP.pack(first)
        params = dataclasses.replace(whole.params, data=data)
        return dataclasses.replace(whole, params=params, blocks=min(size, whole.blocks - first))

    return [part(first) for first in range(0, whole.blocks, size)]


@functools.cache
def _layout(source: str) -> structs.Layout:
    return structs.layout(sources.flattened(f'#include "{source}"'), "Params")


def _define(name: str, value: bool | int | np.dtype | str) -> str:
    if isinstance(value, str):
        return f"{sources.from_cuda(value)}\n"
    if isinstance(value, np.dtype):
        return type_alias(name, value)
    return f"#define {name} {str(value).lower()}\n"


def _kernel_function(name: str, layout: structs.Layout, params: Params, threads: int, has_shared: bool) -> str:
    indices = {offset: index for index, offset in enumerate(params.pointers, 1)}
    arguments = ["constant u32* words [[buffer(0)]]"]
    statements = ["Params p;"]
    for field in layout.fields:
        word = field.offset // 4
        if index := indices.get(field.offset):
            value = f"buffer_{index}"
            arguments.append(f"{field.declared}* {value} [[buffer({index})]]")
        elif field.kind == "pointer":
            value = "nullptr"
        elif field.kind == "i64":
            value = f"i64(u64(words[{word + 1}]) << 32 | u64(words[{word}]))"
        else:
            value = f"as_type<{field.kind}>(words[{word}])"
        statements.append(f"p.{field.path} = {value};")
    arguments += ["threadgroup float* shared [[threadgroup(0)]]"] * has_shared
    shared = "shared" if has_shared else "nullptr"
    position = f"words[{len(params.data) // 4}] + threadgroup_index"
    statements.append(f"run(p, ThreadContext{{{position}, int(simd_group), int(lane), {shared}}});")
    signature = f"void {name}({', '.join((*arguments, *_POSITION_ARGUMENTS))})"
    return f"[[kernel, max_total_threads_per_threadgroup({threads})]] {signature} {{\n" + "\n".join(statements) + "\n}"
