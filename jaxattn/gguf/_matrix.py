"""`QuantizedMatrix` and `dequantize`."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxattn._ops import arguments
from jaxattn._ops.arguments import BadType, BadValue
from jaxattn._quants import packing
from jaxattn._quants.formats import FORMATS, Format


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedMatrix:
    """An `[N, K]` matrix, or a stack of them, in one of GGML's block formats. Make one with `from_bytes` or `load`.

    It is a pytree with one leaf, whose leading axes are the matrix's own. So `jax.device_put` shards its rows, and
    `jax.vmap` and `lax.scan` run over a stack.
    """

    packed: jax.Array
    """The rows in the device's layout, which may change between releases. Store `to_bytes()` instead."""
    qtype: str = dataclasses.field(metadata={"static": True})
    """The format's name, such as "Q4_K"."""
    in_features: int = dataclasses.field(metadata={"static": True})
    """K."""

    @classmethod
    def from_bytes(cls, data: ArrayLike, qtype: str | enum.Enum) -> "QuantizedMatrix":
        """Takes rows as a GGUF file holds them, and rearranges their bits for the device.

        Args:
          data: uint8 `[N, row_bytes]`, or `[E, N, row_bytes]` for stacked experts.
          qtype: "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K" or "Q6_K", in any letter case,
            or a `gguf.GGMLQuantizationType`.

        Raises:
          ValueError, TypeError: For another type, or if a row is not a whole number of its blocks.

        Example:
          >>> QuantizedMatrix.from_bytes(np.zeros((4, 288), np.uint8), "Q4_K")
          QuantizedMatrix(Q4_K[4, 512])
        """
        with arguments.errors_from("QuantizedMatrix.from_bytes"):
            format = _format(qtype)
            if isinstance(data, bytes | bytearray):
                raise BadType("data must be an array; use np.frombuffer(data, np.uint8).reshape(N, -1).")
            data = arguments.array("data", data)
            if data.dtype != np.uint8:
                raise BadType(f"data must be uint8, but is {data.dtype}.")
            if data.ndim < 2:
                raise BadValue(f"data must be [N, row_bytes] or [E, N, row_bytes], but has shape {data.shape}.")
            blocks, rest = divmod(data.shape[-1], format.block_bytes)
            if rest:
                raise BadValue(
                    f"a row of data must be whole {format.name} blocks of {format.block_bytes} bytes "
                    f"({format.block} weights), but has {data.shape[-1]} bytes."
                )
        return cls(packing.pack(arguments.on_device(data), format), format.name, blocks * format.block)

    def to_bytes(self) -> jax.Array:
        """The uint8 array that `from_bytes` was given."""
        return packing.unpack(self.packed, FORMATS[self.qtype], self.in_features)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.packed.shape[:-1], self.in_features)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """On the device."""
        return self.packed.size * self.packed.dtype.itemsize

    def __getitem__(self, index: Any) -> "QuantizedMatrix":
        """Indexes the axes before K as an array's: `w[i]` picks an expert, `embedding[tokens]` picks rows.

        Raises:
          IndexError: For an index on the host that is out of range. One on the device is clamped, as in `jax.numpy`.
        """
        index = tuple(
            arguments.array("index", x) if isinstance(x, list) else x
            for x in (index if type(index) is tuple else [index])
        )
        if len(index) >= self.ndim or any(x is Ellipsis or x is None for x in index):
            raise IndexError(f"{self} takes up to {self.ndim - 1} integers, slices or arrays; its rows stay whole.")
        for x, size in zip(index, self.shape, strict=False):
            is_known = isinstance(x, int | np.integer | np.ndarray) and np.asarray(x).dtype != bool
            if is_known and (outside := np.extract((x < -size) | (x >= size), x)).size:
                raise IndexError(f"index {outside[0]} is out of range for {self}.")
        # Outside jit, JAX sends even a constant index to the device by an implicit transfer.
        with jax.transfer_guard_host_to_device("allow"):
            return dataclasses.replace(self, packed=jnp.asarray(self.packed)[index])

    def __iter__(self) -> Iterator["QuantizedMatrix"]:
        return (self[i] for i in range(self.shape[0]))

    def __repr__(self) -> str:
        # JAX fills pytrees with other things than arrays, such as shardings.
        shape = list(self.shape) if hasattr(self.packed, "shape") else f", {self.packed!r}"
        return f"QuantizedMatrix({self.qtype}{shape})"


def dequantize(w: QuantizedMatrix, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The weights of `w` as an array of `w.shape`: exactly GGML's float32 values, then rounded to `dtype`.

    Raises:
      TypeError: If `w` is not a `QuantizedMatrix`, or `dtype` not a floating-point type.
    """
    with arguments.errors_from("gguf.dequantize"):
        format = checked_format(w)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise BadType(f"dtype must be a floating-point type, but is {jnp.dtype(dtype)}.")
    return packing.dequantize(w.packed, format, w.in_features, jnp.dtype(dtype))


def checked_format(w: Any) -> Format:
    """The format of an argument named `w`. Kernels trust its leaf's size, which `jax.tree.map` may have changed."""
    if not isinstance(w, QuantizedMatrix):
        raise BadType(f"w must be a QuantizedMatrix, but is {arguments.describe(w)}.")
    format = _format(w.qtype)
    size = sum(format.section_sizes(w.in_features))
    if w.in_features % format.block or w.packed.dtype != np.uint16 or w.packed.shape[-1:] != (size,):
        raise BadValue(
            f"the leaf of w must be uint16[..., {size}], as from_bytes makes it, "
            f"but is {arguments.describe(w.packed)}. It cannot be cast, or split along its last axis."
        )
    return format


def _format(qtype: Any) -> Format:
    name = qtype.name if isinstance(qtype, enum.Enum) else qtype
    if not isinstance(name, str):
        raise BadType(f"qtype must be a name or a gguf.GGMLQuantizationType, but is {arguments.describe(qtype)}.")
    if name.upper() not in FORMATS:
        is_mixture = name.upper().rpartition("_")[0] in FORMATS
        hint = " That names a file's mixture of types; each tensor has its own." if is_mixture else ""
        raise BadValue(f"qtype must be one of {', '.join(FORMATS)}, but is {name!r}.{hint}")
    return FORMATS[name.upper()]
