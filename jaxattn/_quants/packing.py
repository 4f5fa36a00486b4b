"""Converts rows between a file's layout, the device's and float32. `formats` describes the first two.

Only the last axis is ever touched, so the other axes may have any sizes, and may be sharded.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._quants.formats import CHUNK, INT8, Coding, Format


@functools.partial(jax.jit, static_argnums=1)
def pack(data: jax.Array, format: Format) -> jax.Array:
    """Converts a file's uint8 rows to the device's uint16 rows."""
    blocks = _split(data, format.block_bytes)
    quants, below = [], 0
    for plane in format.planes:
        stored = blocks[..., plane.offset : plane.offset + format.block * plane.bits // 8]
        quants.append(_join(_extract(stored, plane.bits, plane.stride)) << below)
        below += plane.bits
    strings = _deposit(_combine(quants), format.quant_bits, CHUNK, np.uint16)
    size, _ = format.section_sizes(blocks.shape[-2] * format.block)
    header = list(itertools.chain(*format.header))
    width, count = _header_words(format)
    headers = _deposit(_join(_collect(blocks, _in_words(header, width, count), np.uint16)), width, 1, np.uint16)
    return jnp.concatenate([strings[..., :size], _pad(headers, CHUNK)], axis=-1)


@functools.partial(jax.jit, static_argnums=(1, 2))
def unpack(rows: jax.Array, format: Format, in_features: int) -> jax.Array:
    """The inverse of `pack`."""
    quants, headers = _sections(rows, format, in_features)
    positions = {source: position for position, source in enumerate(itertools.chain(*format.header))}
    pieces = {
        byte: _collect(headers, [[positions[8 * byte + bit] for bit in range(8)]], np.uint8)
        for byte in {source // 8 for source in positions}
    }
    for plane in format.planes:
        fields = _split(quants & (2**plane.bits - 1), format.block)
        pieces[plane.offset] = _deposit(fields, plane.bits, plane.stride, np.uint8)
        quants >>= plane.bits
    return _join(jnp.concatenate([pieces[offset] for offset in sorted(pieces)], axis=-1))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def dequantize(rows: jax.Array, format: Format, in_features: int, dtype: Any) -> jax.Array:
    """Returns the weights. Every product is exact in float32, so any order of operations gives GGML's values."""
    stored, headers = _sections(rows, format, in_features)
    quants = _look_up(stored, format.codebook) if format.codebook else _integers(stored, format.quant_coding)
    quants = _split(quants, format.group)
    if format.has_exponents:
        return _join(_times_power_of_two(quants, headers)).astype(dtype)

    per_group = 2 if format.minimums else 1
    factors_at = len(format.scales) * per_group * format.scale_bits // 16
    numbers = _split(_extract(headers[..., :factors_at], format.scale_bits, 1), per_group)
    scales, minimums = numbers[..., 0], numbers[..., -1]
    if format.factors:
        factors = _float16(headers[..., factors_at : factors_at + per_group])
        scales = factors[..., :1] * _integers(scales, format.scale_coding)
        minimums = -(factors[..., -1:] * _integers(minimums, Coding()))
    else:
        scales, minimums = _float16(scales), _float16(minimums)

    weights = _join(scales)[..., None] * quants
    if format.minimums:
        weights += _join(minimums)[..., None]
    return _join(weights).astype(dtype)


def _sections(rows: jax.Array, format: Format, in_features: int) -> tuple[jax.Array, jax.Array]:
    """Returns one quant for each weight, and the headers as `[..., blocks, words]`."""
    size, _ = format.section_sizes(in_features)
    width, count = _header_words(format)
    headers = _extract(rows[..., size:], width, 1)[..., : in_features // format.block * count]
    return _extract(rows[..., :size], format.quant_bits, CHUNK)[..., :in_features], _split(headers, count)


def _header_words(format: Format) -> tuple[int, int]:
    """Returns the bits in each word of a header, which are 16 unless it is a single byte, and the number of words."""
    return (8, 1) if format.header_bytes == 1 else (16, format.header_bytes // 2)


def _look_up(indices: jax.Array, codebook: Sequence[int]) -> jax.Array:
    """Returns the codebook's entries. Unlike a gather, selects and shifts fuse, and keep any sharding."""
    words = np.array(codebook, np.int8).view("<u4")
    low, high = (jnp.where(indices & 4 == 0, words[i], words[i + 1]) for i in (0, 2))
    entries = jnp.where(indices & 8 == 0, low, high) >> (indices.astype(np.uint32) & 3) * 8
    return _integers(entries.astype(np.uint16) & 255, INT8)


def _times_power_of_two(quants: jax.Array, exponents: jax.Array) -> jax.Array:
    """Returns `quants * 2 ** (exponents - 128)`. It works on the bits, because XLA may flush subnormal products."""
    bits, exponents = lax.bitcast_convert_type(quants, np.int32), exponents.astype(np.int32)
    biased = (bits >> 23 & 255) + exponents - 128
    normal = jnp.where(biased < 255, biased << 23 | bits & 0x7FFFFF, 255 << 23)
    size = jnp.where((biased > 0) & (quants != 0), normal, abs(quants).astype(np.int32) << exponents + 21)
    return lax.bitcast_convert_type(size | bits & -(2**31), np.float32)


def _integers(bits: jax.Array, coding: Coding) -> jax.Array:
    return (bits ^ np.uint16(coding.flip)).astype(np.float32) - coding.zero


def _float16(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, np.float16).astype(np.float32)


def _extract(words: jax.Array, bits: int, stride: int) -> jax.Array:
    """Unpacks bit fields of size `bits` into one element each.

    The words form `stride` interleaved strings of bits. Word `i` belongs to string `i % stride`, and so does field `i`.
    """
    return _recut(words, np.iinfo(words.dtype).bits, bits, stride)


def _deposit(fields: jax.Array, bits: int, stride: int, dtype: Any) -> jax.Array:
    """The inverse of `_extract`."""
    return _recut(fields.astype(dtype), bits, np.iinfo(dtype).bits, stride)


def _recut(pieces: jax.Array, old_bits: int, new_bits: int, stride: int) -> jax.Array:
    """Cuts `stride` interleaved strings of bits into pieces of another size. Zeros fill up a common multiple."""
    period = math.lcm(old_bits, new_bits)
    count = period // old_bits
    periods = _split(_split(_pad(pieces, count * stride), count * stride), stride)

    def contribution(old: int) -> jax.Array:
        """Returns the bits that one old piece gives to each of the new ones."""
        right = (np.arange(0, period, new_bits) - old * old_bits).reshape(*[1] * (periods.ndim - 2), -1, 1)
        overlaps = (-new_bits < right) & (right < old_bits)
        down, up, mask = (
            np.where(overlaps, x, 0).astype(pieces.dtype) for x in (right.clip(0), (-right).clip(0), 2**new_bits - 1)
        )
        return periods[..., old : old + 1, :] >> down << up & mask

    return _join(_join(_combine(map(contribution, range(count)))))


def _combine(parts: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.or_, parts)


def _collect(words: jax.Array, numbers: Sequence[Sequence[int]], dtype: Any) -> jax.Array:
    """Makes each of `numbers` from the bits that it lists, which are counted along the last axis of `words`."""
    width = np.iinfo(words.dtype).bits

    def make(sources: Sequence[int]) -> jax.Array:
        number = jnp.zeros_like(words[..., :1], dtype)
        # Bits that are neighbours in one word move together.
        for (word, _), run in itertools.groupby(enumerate(sources), lambda bit: (bit[1] // width, bit[1] - bit[0])):
            (target, source), *rest = run
            number |= (words[..., word : word + 1] >> source % width & (2 << len(rest)) - 1).astype(dtype) << target
        return number

    return jnp.concatenate([words[..., :0].astype(dtype), *map(make, numbers)], axis=-1)


def _in_words(bits: Sequence[int], width: int, count: int) -> list[Sequence[int]]:
    return [bits[i * width : (i + 1) * width] for i in range(count)]


def _split(x: jax.Array, size: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def _join(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def _pad(x: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % multiple)])
