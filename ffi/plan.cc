#include "plan.h"

#include <cstring>
#include <string>

namespace jaxattn {
namespace {

void Require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(std::string("malformed launch plan: ") + otherwise);
}

class Reader {
 public:
  explicit Reader(std::string_view data) : rest_(data) {}

  bool done() const { return rest_.empty(); }

  std::string_view Take(uint64_t size) {
    Require(size <= rest_.size(), "it ends early");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  uint64_t Word() {
    uint64_t word;
    std::memcpy(&word, Take(sizeof word).data(), sizeof word);
    return word;
  }

  std::string_view Bytes() { return Take(Word()); }

  // A list of structs that consist of words.
  template <typename T>
  std::vector<T> List() {
    const uint64_t count = Word();
    Require(count <= rest_.size() / sizeof(T), "it ends early");
    std::vector<T> items(count);
    if (count) std::memcpy(items.data(), Take(count * sizeof(T)).data(), count * sizeof(T));
    return items;
  }

 private:
  std::string_view rest_;
};

void CheckSlot(const Launch& launch, uint64_t offset, uint64_t size, uint64_t alignment) {
  const size_t room = launch.params.size();
  Require(offset % alignment == 0 && offset <= room && size <= room - offset, "a slot lies outside the parameters");
}

void CheckTensorMap(const TensorMapSlot& map, uint64_t buffer_bytes) {
  Require(map.rank >= 1 && map.rank <= kMaxRank, "a tensor map's rank is not 1 to 5");
  Require(map.origin_bytes % (1ull << 34) == 0 && map.origin_bytes <= INT64_MAX && buffer_bytes <= INT64_MAX &&
              (map.origin_bytes == 0 || map.rank < kMaxRank),
          "a tensor map's origin cannot be reached");
  const uint64_t room = map.origin_bytes + buffer_bytes;
  uint64_t extent = map.element_bytes;
  Require(extent >= 1 && extent <= room, "a tensor map reaches past its buffer");
  for (uint64_t axis = 0; axis < map.rank; ++axis) {
    const uint64_t stride = axis ? map.strides_bytes[axis - 1] : map.element_bytes;
    Require(map.sizes[axis] >= 1 && map.box[axis] >= 1 && map.box[axis] <= 256, "a tensor map's size or box is bad");
    Require(stride == 0 || map.sizes[axis] - 1 <= (room - extent) / stride, "a tensor map reaches past its buffer");
    extent += (map.sizes[axis] - 1) * stride;
  }
}

Launch ReadLaunch(Reader& reader, const Plan& so_far) {
  const std::vector<uint64_t>& buffer_bytes = so_far.buffer_bytes;
  // Braces evaluate left to right.
  Launch launch{reader.Bytes(),
                reader.Bytes(),
                reader.Bytes(),
                reader.Bytes(),  //
                reader.Word(),
                reader.Word(),
                reader.Word(),
                reader.Word(),  //
                reader.List<PointerSlot>(),
                reader.List<TensorMapSlot>()};
  for (auto step = so_far.steps.rbegin(); launch.image.empty() && step != so_far.steps.rend(); ++step) {
    const Launch* earlier = std::get_if<Launch>(&*step);
    if (earlier && earlier->digest == launch.digest) launch.image = earlier->image;
  }
  Require(!launch.digest.empty() && !launch.name.empty() && !launch.image.empty(), "a kernel is missing");
  Require(!launch.params.empty() && launch.params.size() <= kMaxParamBytes, "parameters are not 1 to 4096 bytes");
  Require(launch.blocks >= 1 && launch.blocks <= INT32_MAX && launch.blocks_per_sm <= 64, "the grid is out of range");
  Require(launch.threads >= 1 && launch.threads <= 1024 && launch.shared_bytes <= 1 << 20, "a block is out of range");
  for (const PointerSlot& pointer : launch.pointers) {
    CheckSlot(launch, pointer.offset, sizeof(void*), sizeof(void*));
    Require(pointer.buffer < buffer_bytes.size(), "a pointer names no buffer");
  }
  for (const TensorMapSlot& map : launch.tensor_maps) {
    CheckSlot(launch, map.offset, kTensorMapBytes, 64);
    Require(map.buffer < buffer_bytes.size(), "a tensor map names no buffer");
    CheckTensorMap(map, buffer_bytes[map.buffer]);
  }
  return launch;
}

}  // namespace

Plan DecodePlan(std::string_view encoded) {
  Reader reader(encoded);
  Require(reader.Take(4) == "JXAP", "it does not start with JXAP");
  if (const uint64_t version = reader.Word(); version != kPlanVersion) {
    throw std::invalid_argument("the program holds a launch plan of version " + std::to_string(version) +
                                ", but this jaxattn reads version " + std::to_string(kPlanVersion) +
                                "; upgrade or reinstall jaxattn");
  }
  Plan plan;
  plan.buffer_bytes = reader.List<uint64_t>();
  for (uint64_t steps = reader.Word(); steps > 0; --steps) {
    const uint64_t kind = reader.Word();
    Require(kind <= 1, "a step is of no known kind");
    if (kind == 0) {
      const Zero zero{reader.Word()};
      Require(zero.buffer < plan.buffer_bytes.size(), "a step clears no buffer");
      plan.steps.emplace_back(zero);
    } else {
      plan.steps.emplace_back(ReadLaunch(reader, plan));
    }
  }
  Require(reader.done(), "bytes follow its last step");
  return plan;
}

std::vector<std::string_view> Cubins(std::string_view image) {
  if (image.substr(0, 4) != "JXAB") return {image};
  Reader reader(image.substr(4));
  std::vector<std::string_view> cubins;
  for (uint64_t count = reader.Word(); count > 0; --count) cubins.push_back(reader.Bytes());
  Require(!cubins.empty(), "a kernel is missing");
  return cubins;
}

void CheckBuffers(const Plan& plan, const std::vector<Buffer>& buffers) {
  if (buffers.size() != plan.buffer_bytes.size()) {
    throw std::invalid_argument("the plan is for " + std::to_string(plan.buffer_bytes.size()) +
                                " buffers, but the call has " + std::to_string(buffers.size()));
  }
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i].bytes != plan.buffer_bytes[i]) {
      throw std::invalid_argument("the plan expects " + std::to_string(plan.buffer_bytes[i]) + " bytes in buffer " +
                                  std::to_string(i) + ", but the call has " + std::to_string(buffers[i].bytes));
    }
  }
}

}  // namespace jaxattn
