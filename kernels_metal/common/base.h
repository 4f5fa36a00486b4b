// What every kernel needs: scalar types, conversions, loads and stores, and a thread's position in the grid.
//
// A kernel file declares `struct Params` and `run(params, context)`. The host puts the constants before it, as macros,
// and a `[[kernel]]` function after it, which fills in the parameters; see
// jaxattn/_backends/metal/runtime/entry_point.py.
//
// All arithmetic is in float. 16-bit and 8-bit values are only stored, and are converted by hand, so that nothing
// depends on a GPU's or a compiler's support for them.
#pragma once

#include <metal_stdlib>

#define DEVICE inline __attribute__((always_inline))
// An array stays in registers only if every loop that indexes it is unrolled.
#define UNROLL _Pragma("clang loop unroll(full)")

using u8 = uchar;
using i8 = int8_t;
using u16 = ushort;
using u32 = uint;
using i64 = long;
using u64 = ulong;

struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};

constant constexpr int LANES = 32;  // The threads in a SIMD group.
constant constexpr float LOG2_E = 1.4426950408889634f;
constant constexpr float LN_2 = 0.6931471805599453f;

// A thread's position in the grid, and its threadgroup's memory.
struct ThreadContext {
  u32 threadgroup_index;  // Counted over all parts of the grid, which has only one axis.
  int simd_group, lane;
  threadgroup float* shared;  // SHARED_BYTES of threadgroup memory, or null if that is 0.
};

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Removes the innermost coordinate, of an axis of `size`, from a flat index, and returns it.
DEVICE int pop_coordinate(thread u32& index, int size) {
  const int coordinate = int(index % u32(size));
  index /= u32(size);
  return coordinate;
}

DEVICE void sync_threadgroup() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }
DEVICE float shuffle_xor(float x, int mask) { return metal::simd_shuffle_xor(x, ushort(mask)); }

DEVICE float float_of(u32 bits) { return as_type<float>(bits); }
DEVICE u32 bits_of(float x) { return as_type<u32>(x); }
DEVICE float minus_infinity() { return -INFINITY; }

// ---------------------------------------------------------------- conversions

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(i8 x) { return float(x); }
DEVICE float to_float(bf16 x) { return float_of(u32(x.bits) << 16); }
DEVICE float to_float(f16 x) { return float(as_type<half>(x.bits)); }
DEVICE float to_float(e4m3 x) {
  // Moving the bit fields into a half's gives a value 2^8 too small. Scaling it back as a float is exact, because even
  // a subnormal half is a normal float.
  const u32 abs_bits = u32(x.bits) & 0x7fu, sign = u32(x.bits) & 0x80u;
  return abs_bits == 0x7fu ? NAN : 256.0f * float(as_type<half>(u16(sign << 8 | abs_bits << 7)));
}

// Both round to the nearest, ties to even.
DEVICE u16 f16_bits(float x) { return as_type<u16>(half(x)); }
DEVICE u16 bf16_bits(float x) {
  const u32 bits = bits_of(x);
  return (bits & 0x7fffffffu) > 0x7f800000u ? u16(0x7fc0) : u16((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16);
}

// ---------------------------------------------------------------- memory

template <typename T>
DEVICE T load(const device T* from) {
  return *from;
}
DEVICE bf16 load(const device bf16* from) { return bf16{from->bits}; }
DEVICE f16 load(const device f16* from) { return f16{from->bits}; }
DEVICE e4m3 load(const device e4m3* from) { return e4m3{from->bits}; }

DEVICE void store(device float* to, float x) { *to = x; }
DEVICE void store(device bf16* to, float x) { to->bits = bf16_bits(x); }
DEVICE void store(device f16* to, float x) { to->bits = f16_bits(x); }

// These load four adjacent elements, whose address must be aligned to the size of all four.
DEVICE float4 load4(const device float* from) { return *reinterpret_cast<const device float4*>(from); }
template <typename T>
DEVICE float4 load4_of_16_bits(const device T* from) {
  const ushort4 x = *reinterpret_cast<const device ushort4*>(from);
  return float4{to_float(T{x[0]}), to_float(T{x[1]}), to_float(T{x[2]}), to_float(T{x[3]})};
}
DEVICE float4 load4(const device bf16* from) { return load4_of_16_bits(from); }
DEVICE float4 load4(const device f16* from) { return load4_of_16_bits(from); }
DEVICE float4 load4(const device e4m3* from) {
  const uchar4 x = *reinterpret_cast<const device uchar4*>(from);
  return float4{to_float(e4m3{x[0]}), to_float(e4m3{x[1]}), to_float(e4m3{x[2]}), to_float(e4m3{x[3]})};
}
DEVICE float4 load4(const device i8* from) {
  const char4 x = *reinterpret_cast<const device char4*>(from);
  return float4{float(x[0]), float(x[1]), float(x[2]), float(x[3])};
}

// Loads the four columns of a row from `column` on, which is a multiple of 4. Columns past the row's end read as zeros.
template <int WIDTH, typename T>
DEVICE float4 load_columns(const device T* row, int column) {
  float4 x = float4(0.0f);
  if (WIDTH % 4 == 0) {
    if (column < WIDTH) x = load4(row + column);
  } else {
    UNROLL for (int i = 0; i < 4; ++i) {
      if (column + i < WIDTH) x[i] = to_float(load(row + column + i));
    }
  }
  return x;
}

template <int WIDTH, typename T>
DEVICE void store_columns(device T* row, int column, float4 x) {
  UNROLL for (int i = 0; i < 4; ++i) {
    if (column + i < WIDTH) store(row + column + i, x[i]);
  }
}

// An array whose leading axis may be broadcast over the batch, so that several sequences share one slice of it.
struct BatchedArray {
  const device u8* data;
  const device int* indices;  // [batch]: the slice that each sequence uses. If null, sequence i uses slice i.
  i64 stride;                 // The distance between slices, in elements; 0 if there is only one slice.
};

DEVICE int batch_slice_index(BatchedArray array, int batch) {
  return array.indices != nullptr ? array.indices[batch] : array.stride != 0 ? batch : 0;
}
template <typename T>
DEVICE const device T* batch_slice_of(BatchedArray array, int batch) {
  return reinterpret_cast<const device T*>(array.data) + batch_slice_index(array, batch) * array.stride;
}
