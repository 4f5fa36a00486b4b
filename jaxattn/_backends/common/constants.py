"""A kernel's compile-time constants, and the names that kernel sources give to dtypes."""

from collections.abc import Mapping

import numpy as np

Constants = Mapping[str, bool | int | np.dtype | str]
"""Constants by name. A dtype defines a type alias, and a string is generated source, whose name is only a label."""

_C_TYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "float",
    "float64": "double",
    "float8_e4m3fn": "e4m3",
    "int8": "i8",
    "int32": "int",
    "int64": "i64",
}


def type_alias(name: str, dtype: np.dtype) -> str:
    """The line of C++ that makes `name` stand for `dtype`, in CUDA and in Metal."""
    return f"using {name} = {_C_TYPES[dtype.name]};\n"
