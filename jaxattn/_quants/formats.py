"""The GGML block formats, described once for every back end.

A block holds small integers, its *quants*, in groups of 16 or 32. In every format

    weight = scale * quant + minimum

where a group's scale and minimum are float16 numbers or, in the K-quants, small integers that the block's float16
*factors* (GGML's `d` and `dmin`) multiply, the minimum's with a minus sign. Scales, minimums and factors make up the
block's *header*. In the IQ4 types and MXFP4 a stored quant is an index into a *codebook* of 16 integers, and MXFP4's
scale is a power of two, `2 ** (exponent - 128)`.

On the device a row has the same bits in another order, as two sections of uint16 that each end on a 16-byte chunk:

1. Its quants, as eight strings of bits. Element `i` of each chunk belongs to string `i`, which holds quants `i`,
   `i + 8`, `i + 16`, ... from its lowest bit up. A shift and a mask then make a tensor core's operand.
2. Its headers. Each is a string of bits: every group's scale and minimum in turn, then the factors.
"""

import dataclasses
from collections.abc import Iterable

Bits = tuple[int, ...]
"""Where the bits of one number lie in a file's block, lowest first. Bit `b` of byte `n` is `8 * n + b`."""

CHUNK = 8
"""The uint16 elements in a chunk of 16 bytes."""


@dataclasses.dataclass(frozen=True)
class BitPlane:
    """A field of a file's block that holds some bits of every quant, such as GGML's `qs` or `qh`.

    Each run of `stride` bytes holds consecutive quants in the bytes' lowest `bits`, the next ones above those, etc.
    """

    offset: int
    bits: int
    stride: int


@dataclasses.dataclass(frozen=True)
class Coding:
    """How stored bits encode a signed integer, which is `(bits ^ flip) - zero`."""

    zero: int = 0
    flip: int = 0


INT8 = Coding(zero=128, flip=128)


@dataclasses.dataclass(frozen=True, repr=False)
class Format:
    """Where one GGML type keeps each of its numbers in a file's block."""

    name: str
    planes: tuple[BitPlane, ...]
    """The plane of the quants' low bits, then that of any high bits."""
    scales: tuple[Bits, ...]
    minimums: tuple[Bits, ...] = ()
    factors: tuple[Bits, ...] = ()
    """A K-quant's float16 factor of the scales, then that of any minimums."""
    quant_coding: Coding = Coding()
    scale_coding: Coding = Coding()
    codebook: tuple[int, ...] = ()
    """The integers that the stored quants stand for. One half is not negative, and the other is not positive."""

    def __repr__(self) -> str:
        return self.name

    @property
    def block(self) -> int:
        """The number of weights in a block."""
        return 256 if self.factors else 32

    @property
    def group(self) -> int:
        """The number of weights that share a scale."""
        return self.block // len(self.scales)

    @property
    def quant_bits(self) -> int:
        return sum(plane.bits for plane in self.planes)

    @property
    def scale_bits(self) -> int:
        """The bits of one scale. A minimum has as many."""
        return len(self.scales[0])

    @property
    def has_exponents(self) -> bool:
        """Whether each scale is the exponent of a power of two."""
        return not self.factors and self.scale_bits == 8

    @property
    def header(self) -> tuple[Bits, ...]:
        """The numbers of a block's header, in the device's order."""
        groups = zip(self.scales, self.minimums, strict=True) if self.minimums else zip(self.scales)
        return (*(number for group in groups for number in group), *self.factors)

    @property
    def header_bytes(self) -> int:
        """The size of one header on the device. A K-quant's is read in 4-byte words, so it may be padded."""
        size = sum(map(len, self.header)) // 8
        return size + -size % 4 if self.factors else size

    @property
    def block_bytes(self) -> int:
        """The size of a block in a file."""
        return (self.block * self.quant_bits + sum(map(len, self.header))) // 8

    def section_sizes(self, in_features: int) -> tuple[int, int]:
        """Returns the uint16 elements of the quants and of the headers, in a device row of `in_features` weights."""
        quants, headers = in_features * self.quant_bits // 16, (in_features // self.block * self.header_bytes + 1) // 2
        return quants + -quants % CHUNK, headers + -headers % CHUNK


def _bits(byte: int, first: int, count: int) -> Bits:
    return tuple(range(8 * byte + first, 8 * byte + first + count))


def _numbers(offsets: Iterable[int], first: int, count: int) -> tuple[Bits, ...]:
    return tuple(_bits(byte, first, count) for byte in offsets)


def _float16(*offsets: int) -> tuple[Bits, ...]:
    return _numbers(offsets, 0, 16)


def _six_bits_k(offset: int, nibble: int) -> tuple[Bits, ...]:
    """Locates the eight 6-bit scales or minimums of Q4_K and Q5_K.

    Four have a byte each; the other four have a nibble and the top two bits of those bytes.
    """
    split = (_bits(12 + i, 4 * nibble, 4) + _bits(offset + i, 6, 2) for i in range(4))
    return (*_numbers(range(offset, offset + 4), 0, 6), *split)


_Q3_K_SCALES = tuple(_bits(96 + i % 8, i // 8 * 4, 4) + _bits(104 + i % 4, i // 4 * 2, 2) for i in range(16))
_IQ4_XS_SCALES = tuple(_bits(4, 4 * i, 4) + _bits(2, 2 * i, 2) for i in range(8))
_IQ4_CODEBOOK = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))

FORMATS = {
    format.name: format
    for format in (
        Format("Q4_0", (BitPlane(2, 4, 16),), _float16(0), quant_coding=Coding(8)),
        Format("Q4_1", (BitPlane(4, 4, 16),), _float16(0), _float16(2)),
        Format("Q5_0", (BitPlane(6, 4, 16), BitPlane(2, 1, 1)), _float16(0), quant_coding=Coding(16)),
        Format("Q5_1", (BitPlane(8, 4, 16), BitPlane(4, 1, 1)), _float16(0), _float16(2)),
        Format("Q8_0", (BitPlane(2, 8, 32),), _float16(0), quant_coding=INT8),
        Format("Q2_K", (BitPlane(16, 2, 32),), _numbers(range(16), 0, 4), _numbers(range(16), 4, 4), _float16(80, 82)),
        Format(
            "Q3_K",
            (BitPlane(32, 2, 32), BitPlane(0, 1, 32)),
            _Q3_K_SCALES,
            factors=_float16(108),
            quant_coding=Coding(4),
            scale_coding=Coding(32),
        ),
        Format("Q4_K", (BitPlane(16, 4, 32),), _six_bits_k(4, 0), _six_bits_k(8, 1), _float16(0, 2)),
        Format(
            "Q5_K", (BitPlane(48, 4, 32), BitPlane(16, 1, 32)), _six_bits_k(4, 0), _six_bits_k(8, 1), _float16(0, 2)
        ),
        Format(
            "Q6_K",
            (BitPlane(0, 4, 64), BitPlane(128, 2, 32)),
            _numbers(range(192, 208), 0, 8),
            factors=_float16(208),
            quant_coding=Coding(32),
            scale_coding=INT8,
        ),
        Format("IQ4_NL", (BitPlane(2, 4, 16),), _float16(0), codebook=_IQ4_CODEBOOK),
        Format(
            "IQ4_XS",
            (BitPlane(8, 4, 16),),
            _IQ4_XS_SCALES,
            factors=_float16(0),
            scale_coding=Coding(32),
            codebook=_IQ4_CODEBOOK,
        ),
        Format("MXFP4", (BitPlane(1, 4, 16),), _numbers([0], 0, 8), codebook=_TWICE_E2M1),
    )
}
