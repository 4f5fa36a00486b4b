// What the fake driver writes into a CUtensorMap.
#pragma once

#include <cstdint>

namespace simulator::cuda {

struct TensorMap {
  static constexpr uint32_t kMagic = 0x414d5421;
  static constexpr int kMaxRank = 5;

  uint32_t magic;
  uint8_t rank, element_bytes, swizzle_bytes;
  uint16_t box[kMaxRank];
  uint64_t sizes[kMaxRank], strides_bytes[kMaxRank];
  char* address;
};
static_assert(sizeof(TensorMap) <= 128);

}  // namespace simulator::cuda
