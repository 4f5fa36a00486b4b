// cp.async, TMA and bulk copies. Each takes effect only at the wait that covers it.
#include <algorithm>
#include <cstring>

#include "cuda/block.h"
#include "cuda/tensor_map.h"

namespace simulator::cuda {
namespace {

constexpr size_t kMostParamBytes = 4096;

const TensorMap& MapAt(const void* address) {
  const auto& map = *static_cast<const TensorMap*>(address);
  if (size_t(static_cast<const char*>(address) - static_cast<const char*>(ThisBlock().grid.params)) >=
      kMostParamBytes) {
    Fail("a tensor map has been copied out of the kernel's parameters");
  }
  if (map.magic != TensorMap::kMagic) Fail("the plan has not filled in this tensor map");
  return map;
}

Transfer BoxTransfer(const TensorMap& map, const int* origin, int rank, u32 shared) {
  const u32 row_bytes = map.box[0] * map.element_bytes;
  const int64_t first_byte = int64_t(origin[0]) * map.element_bytes, end_byte = map.sizes[0] * map.element_bytes;
  if (rank != map.rank) Fail("a TMA instruction of rank ", rank, " uses a tensor map of rank ", int(map.rank));
  if (first_byte % kChunkBytes) Fail("misaligned TMA box: column ", origin[0], " is not at a multiple of 16 bytes");
  if (map.swizzle_bytes && row_bytes != map.swizzle_bytes) Fail("a box narrower than its swizzle is not modelled");
  u32 rows = 1;
  for (int axis = 1; axis < rank; ++axis) rows *= map.box[axis];
  ThisBlock().shared.CheckBounds(shared, rows * row_bytes, 128);

  Transfer transfer;
  transfer.pieces.reserve(rows * row_bytes / kChunkBytes);
  for (u32 row = 0; row < rows; ++row) {
    char* start = map.address;
    bool inside = true;
    for (u32 axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      const int64_t index = int64_t(origin[axis]) + rest % map.box[axis];
      inside &= uint64_t(index) < map.sizes[axis];
      start += index * map.strides_bytes[axis];
    }
    for (u32 column = 0; column < row_bytes; column += kChunkBytes) {
      const int64_t byte = first_byte + column;
      const u32 bytes = inside && byte >= 0 ? std::clamp<int64_t>(end_byte - byte, 0, kChunkBytes) : 0;
      transfer.pieces.push_back({Swizzled(shared + row * row_bytes + column, map.swizzle_bytes), bytes, start + byte});
    }
  }
  return transfer;
}

Transfer FlatTransfer(const void* global, u32 shared, int bytes, bool writing) {
  if (bytes <= 0 || bytes % kChunkBytes) Fail("a bulk copy moves a multiple of 16 bytes, not ", bytes);
  CheckGlobal(global, bytes, kChunkBytes, writing);
  ThisBlock().shared.CheckBounds(shared, bytes, kChunkBytes);
  Transfer transfer;
  for (int at = 0; at < bytes; at += kChunkBytes) {
    transfer.pieces.push_back({shared + at, kChunkBytes, static_cast<char*>(const_cast<void*>(global)) + at});
  }
  return transfer;
}

void StartStore(Transfer transfer, bool add) {
  ThisThread().stores.push_back({std::move(transfer), add, ThisBlock().shared.now(), false, {}});
}

}  // namespace

void CopyAsync(u32 to, const void* from, u32 bytes, bool valid) noexcept {
  if (valid) CheckGlobal(from, bytes, bytes, false);
  ThisBlock().shared.BeginFill(to, bytes);
  Thread& thread = ThisThread();
  thread.copies.push_back({to, bytes, valid ? from : nullptr, thread.copy_groups});
}

void CommitCopies() noexcept { ++ThisThread().copy_groups; }

void WaitCopies(int pending) noexcept {
  Thread& thread = ThisThread();
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.copy_groups - pending; ++copy) {
    char* to = ThisBlock().shared.EndFill(copy->to, copy->bytes, true);
    copy->from ? std::memcpy(to, copy->from, copy->bytes) : std::memset(to, 0, copy->bytes);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

void TmaLoad(u32 to, const void* map, const int* coordinates, int rank, u32 barrier) noexcept {
  CheckGlobal(MapAt(map).address, 1, kChunkBytes, false);  // A GPU accesses it even for elements out of bounds.
  StartLoad(BoxTransfer(MapAt(map), coordinates, rank, to), barrier);
}

void TmaStore(const void* map, const int* coordinates, int rank, u32 from) noexcept {
  if (*std::min_element(coordinates, coordinates + rank) < 0) Fail("a TMA store's coordinates cannot be negative");
  CheckGlobal(MapAt(map).address, 1, kChunkBytes, true);
  StartStore(BoxTransfer(MapAt(map), coordinates, rank, from), false);
}

void TmaPrefetch(const void* map) noexcept { MapAt(map); }

void BulkLoad(u32 to, const void* from, int bytes, u32 barrier) noexcept {
  StartLoad(FlatTransfer(from, to, bytes, false), barrier);
}

void BulkStore(void* to, u32 from, int bytes, bool add) noexcept {
  StartStore(FlatTransfer(to, from, bytes, true), add);
}

void CommitStores() noexcept {
  for (Store& store : ThisThread().stores) store.committed = true;
}

void WaitStores(bool written) noexcept {
  std::vector<Store>& stores = ThisThread().stores;
  if (stores.empty()) return;
  Scheduler::Current().Yield();  // A warp that was released too early runs here, so that its race shows.
  auto store = stores.begin();
  for (; store != stores.end() && store->committed; ++store) {
    if (store->data.empty()) store->Read(ThisBlock().shared);
    if (written) store->Write();
  }
  if (written) stores.erase(stores.begin(), store);
}

void Store::Read(SharedMemory& shared) {
  data.resize(pieces.size() * kChunkBytes);
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (pieces[i].bytes == 0) continue;
    std::memcpy(&data[i * kChunkBytes], shared.ReadAsync(pieces[i].shared, issued_at, "TMA store"), kChunkBytes);
  }
}

void Store::Write() const {
  for (size_t i = 0; i < pieces.size(); ++i) {
    const char* from = &data[i * kChunkBytes];
    if (add) {
      for (u32 j = 0; j < pieces[i].bytes / sizeof(float); ++j) {
        reinterpret_cast<float*>(pieces[i].global)[j] += reinterpret_cast<const float*>(from)[j];
      }
    } else if (pieces[i].bytes) {
      std::memcpy(pieces[i].global, from, pieces[i].bytes);
    }
  }
}

}  // namespace simulator::cuda
