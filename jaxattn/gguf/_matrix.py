"""`QuantizedMatrix` and `dequantize`."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxattn._ops import arguments
from jaxattn._ops.arguments import BadType, BadValue
from jaxattn._quants import packing
from jaxattn._quants.formats import FORMATS, Format


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedMatrix:
    """A quantised weight matrix `[N, K]`, or a stack of them, in a GGML block format such as Q4_K or Q8_0.

    Make one with `from_bytes` or `load`. It is a pytree with one leaf, whose leading axes are the matrix's own. So
    `jax.device_put` shards its rows, and `jax.vmap` and `lax.scan` run over a stack. `K` cannot be sharded.

    Examples:
      >>> import numpy as np
      >>> from jaxattn import gguf
      >>> experts = gguf.QuantizedMatrix.from_bytes(np.zeros((8, 4, 288), np.uint8), "Q4_K")
      >>> experts.shape, experts[0].shape
      ((8, 4, 512), (4, 512))
    """

    packed: jax.Array
    """The rows in the device's layout, which may change between releases. Store `to_bytes()` instead."""
    qtype: str = dataclasses.field(metadata={"static": True})
    """The format's name, such as `"Q4_K"`."""
    in_features: int = dataclasses.field(metadata={"static": True})
    """`K`, the number of weights in a row."""

    @classmethod
    def from_bytes(cls, data: ArrayLike, qtype: str | enum.Enum) -> "QuantizedMatrix":
        """Makes a matrix from quantised rows as a GGUF file holds them, and repacks their bits for the device.

        Args:
          data: A uint8 array `[N, row_bytes]`, or `[E, N, row_bytes]` for `E` stacked experts.
          qtype: The format: `"Q4_0"`, `"Q4_1"`, `"Q5_0"`, `"Q5_1"`, `"Q8_0"`, `"Q2_K"`, `"Q3_K"`, `"Q4_K"`, `"Q5_K"`,
            `"Q6_K"`, `"IQ4_NL"`, `"IQ4_XS"` or `"MXFP4"`, in any letter case, or the `gguf` package's
            `GGMLQuantizationType`.

        Returns:
          The matrix, `[N, K]` or `[E, N, K]`.

        Raises:
          ValueError: If `qtype` is another format, `data` has fewer than two axes, or a row is not a whole number of
            blocks.
          TypeError: If `data` is not a uint8 array, or `qtype` is neither a string nor an enum.

        Examples:
          >>> import numpy as np
          >>> from jaxattn import gguf
          >>> gguf.QuantizedMatrix.from_bytes(np.zeros((4, 288), np.uint8), "Q4_K")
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
        """Converts the matrix back to the layout of a GGUF file, which is the form to store.

        Returns:
          The uint8 array that `from_bytes` was given.

        Examples:
          >>> import numpy as np
          >>> from jaxattn import gguf
          >>> gguf.QuantizedMatrix.from_bytes(np.zeros((4, 288), np.uint8), "Q4_K").to_bytes().shape
          (4, 288)
        """
        return packing.unpack(self.packed, FORMATS[self.qtype], self.in_features)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dequantised weights: `(N, K)`, or `(E, N, K)` for a stack."""
        return (*self.packed.shape[:-1], self.in_features)

    @property
    def ndim(self) -> int:
        """The number of axes in `shape`."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size on the device, in bytes."""
        return self.packed.size * self.packed.dtype.itemsize

    def __getitem__(self, index: Any) -> "QuantizedMatrix":
        """Picks experts or embedding rows, as in `w[i]` or `embedding[tokens]`, and keeps them quantised.

        The matrix and the index may be sharded. Only the picked rows move between devices.

        Args:
          index: Integers, slices or arrays, traced or not, for the axes before `K`.

        Returns:
          The selected rows, in the same format.

        Raises:
          IndexError: If an index reaches the axis `K`, or one on the host is out of range. An index on the device is
            clamped, as in `jax.numpy`.

        Examples:
          >>> import numpy as np
          >>> from jaxattn import gguf
          >>> embedding = gguf.QuantizedMatrix.from_bytes(np.zeros((100, 34), np.uint8), "Q8_0")
          >>> embedding[np.array([7, 3])]
          QuantizedMatrix(Q8_0[2, 32])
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
            return dataclasses.replace(self, packed=_picked(jnp.asarray(self.packed), index))

    def __iter__(self) -> Iterator["QuantizedMatrix"]:
        """Iterates over the first axis: the experts of a stack, or the rows of a matrix."""
        return (self[i] for i in range(self.shape[0]))

    def __repr__(self) -> str:
        # JAX fills pytrees with other things than arrays, such as shardings.
        shape = list(self.shape) if hasattr(self.packed, "shape") else f", {self.packed!r}"
        return f"QuantizedMatrix({self.qtype}{shape})"


def dequantize(w: QuantizedMatrix, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Dequantises GGUF weights to a dense array: exactly GGML's float32 values, then rounded to `dtype`.

    Args:
      w: The quantised matrix, a stack of them, or rows picked from one.
      dtype: The floating-point dtype of the result.

    Returns:
      The weights, as an array of shape `w.shape`.

    Raises:
      TypeError: If `w` is not a `QuantizedMatrix`, or `dtype` is not a floating-point type.
      ValueError: If the leaf of `w` was cast, or split along its last axis.

    Examples:
      >>> import numpy as np
      >>> from jaxattn import gguf
      >>> block = np.frombuffer(np.float16(0.5).tobytes() + bytes(range(32)), np.uint8)
      >>> gguf.dequantize(gguf.QuantizedMatrix.from_bytes(block[None], "Q8_0"))[0, :4].tolist()
      [0.0, 0.5, 1.0, 1.5]
    """
    with arguments.errors_from("gguf.dequantize"):
        format = checked_format(w)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise BadType(f"dtype must be a floating-point type, but is {jnp.dtype(dtype)}.")
    return packing.dequantize(w.packed, format, w.in_features, jnp.dtype(dtype))


def checked_format(w: Any) -> Format:
    """Checks an argument named `w`, and returns its format.

    Kernels trust the size of its leaf, which `jax.tree.map` may have changed.
    """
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


def _picked(packed: jax.Array, index: tuple[Any, ...]) -> jax.Array:
    """Returns `packed[index]`. On Explicit axes, JAX wants to be told how the result of a lookup is sharded."""
    own = jax.typeof(packed).sharding
    arrays = [x for x in index if not isinstance(x, slice)]
    layouts = [jax.typeof(x).sharding for x in arrays if isinstance(x, jax.Array)]
    # Under vmap, an index can be sharded although its type does not show it.
    sharded = own if any(own.spec) else next((layout for layout in layouts if layout.mesh.explicit_axes), None)
    # JAX makes a slice of a single index, and for that XLA would gather a sharded embedding, even on Auto axes.
    if len(index) == len(arrays) == 1 and np.ndim(index[0]) == 0 and (sharded or (layouts and packed.ndim == 2)):
        return _picked(packed, (jnp.expand_dims(index[0], 0),))[0]
    if sharded is None or not arrays:
        return packed[index]
    # A mask stands for one axis of the result, and takes as many of the matrix as it has.
    masks = [np.ndim(x) for x in arrays if jnp.result_type(x) == np.bool_]
    rank = max(1 if jnp.result_type(x) == np.bool_ else np.ndim(x) for x in arrays) + len(index) - len(arrays)
    kept = own.spec[len(index) + sum(masks) - len(masks) :]
    # The result of one index is sharded like it, over those mesh axes that the matrix's other axes leave free.
    leading = layouts[0].spec if len(index) == len(layouts) == 1 and not masks else [None] * rank
    leading = [None if set(jax.tree.leaves(axes)) & set(jax.tree.leaves(kept)) else axes for axes in leading]
    return packed.at[index].get(mode="clip", out_sharding=NamedSharding(sharded.mesh, PartitionSpec(*leading, *kept)))


def _format(qtype: Any) -> Format:
    name = qtype.name if isinstance(qtype, enum.Enum) else qtype
    if not isinstance(name, str):
        raise BadType(f"qtype must be a name or a gguf.GGMLQuantizationType, but is {arguments.describe(qtype)}.")
    if name.upper() not in FORMATS:
        is_mixture = name.upper().rpartition("_")[0] in FORMATS
        hint = " That names a file's mixture of types; each tensor has its own." if is_mixture else ""
        raise BadValue(f"qtype must be one of {', '.join(FORMATS)}, but is {name!r}.{hint}")
    return FORMATS[name.upper()]
