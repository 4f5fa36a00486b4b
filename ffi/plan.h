// A launch plan, as jaxattn/_plan.py encodes it.
//
// A word is 64 bits, little-endian and unaligned. Bytes and lists start with their length in a word.
//
//   plan    "JXAP", version, list of buffer sizes (operands, then results), list of steps
//   step    0 (zero), buffer
//           1 (launch), bytes digest, bytes name, bytes image, bytes params,
//                       blocks, blocks_per_sm, threads, shared_bytes, list of PointerSlot, list of TensorMapSlot
//
// An empty image stands for that of an earlier launch with the same digest. For CUDA an image is a cubin, or
// "JXAB" and a list of bytes, each the same kernel's cubin for another architecture.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <variant>
#include <vector>

namespace jaxattn {

constexpr uint64_t kPlanVersion = 1;
constexpr size_t kMaxParamBytes = 4096;
constexpr size_t kTensorMapBytes = 128;
constexpr size_t kMaxRank = 5;

// A place in a kernel's parameters that gets a buffer's address.
struct PointerSlot {
  uint64_t offset, buffer;
};

// A place that gets a TMA descriptor of a buffer. Axes are listed innermost first.
struct TensorMapSlot {
  uint64_t offset, buffer;
  uint64_t element_bytes, swizzle_bytes;
  // How far before the buffer the coordinates count from: 0, or a multiple of 2^34. The descriptor must still hold the
  // buffer's own address, because TMA goes there for elements that are out of bounds, and faults if it is not mapped.
  // So it gets one more axis, on which the coordinate 2^30 moves an address back that far, modulo 2^64.
  uint64_t origin_bytes;
  uint64_t rank;
  uint64_t sizes[kMaxRank], strides_bytes[kMaxRank - 1], box[kMaxRank];
};

struct Zero {
  uint64_t buffer;
};

struct Launch {
  std::string_view digest;  // Identifies name, image and shared_bytes together.
  std::string_view name, image, params;
  uint64_t blocks;
  uint64_t blocks_per_sm;  // If not 0, caps `blocks` at this many CTAs for each SM.
  uint64_t threads, shared_bytes;
  std::vector<PointerSlot> pointers;
  std::vector<TensorMapSlot> tensor_maps;
};

struct Plan {
  std::vector<uint64_t> buffer_bytes;
  std::vector<std::variant<Zero, Launch>> steps;
};

// The plan refers to `encoded`. Throws std::invalid_argument unless every offset and buffer number is in range.
Plan DecodePlan(std::string_view encoded);

// The cubins of a CUDA launch's image, in order of preference. There is at least one.
std::vector<std::string_view> Cubins(std::string_view image);

struct Buffer {
  void* address;
  uint64_t bytes;
};

// Throws std::invalid_argument unless these are as many, and as large, as the plan was made for.
void CheckBuffers(const Plan& plan, const std::vector<Buffer>& buffers);

}  // namespace jaxattn
