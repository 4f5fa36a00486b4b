// A 16-bit bias that reaches a warp's scores through shared memory, by TMA and ldmatrix. Beside a MatrixFragment, whose
// place it takes, it needs no exchange between lanes and holds no registers while it is on its way.
//
// Constants: Bias.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/tile.cuh"
#include "attention/fragment.cuh"
#include "ptx/sm80.cuh"

// `Buffers` is a Ring that never advances: stage w is warp w's. The warp loads it itself, so it needs no `empty`
// barrier. Each `load` must be followed by one `arrange`, and by the use of all elements, before the next.
template <typename Buffers, int N>
class StagedBias {
 public:
  using Block = Tile<WARP_ROWS, 2 * N>;

  DEVICE explicit StagedBias(int warp) { buffers_.stage = warp; }

  // The map's box is 16 rows of one panel. Elements past the last query or key arrive as zeros.
  DEVICE void load(const TensorMap& map, const BroadcastTensor& bias, int batch, int head,
                   FragmentOrigin<false> origin) const {
    const int slice = bias.array.indices ? load_constant(bias.array.indices + batch) : bias.array.stride ? batch : 0;
    sync_warp();
    if (elect_one()) {
      buffers_.full().arrive_expecting(Block::BYTES);
      Block{buffers_.data()}.load(map, origin.warp_row, min(head, bias.heads - 1), slice, buffers_.full(),
                                  origin.warp_column);
    }
    sync_warp();
  }

  DEVICE void arrange() {
    buffers_.wait_full();
    buffers_.parity ^= 1;
    const int lane = lane_index();
#pragma unroll
    for (int k = 0; k < N / 8; ++k) {
      const u32 panel = buffers_.data() + k / 4 * Block::PANEL_BYTES;
      load_matrices(words_[k], panel + swizzled(lane % 16, k % 4 * 2 + lane / 16));
    }
  }

  DEVICE float at(int i) const { return unpack<Bias>(words_[i / 8][i / 2 % 4], i % 2); }

 private:
  Buffers buffers_;
  u32 words_[N / 8][4];
};
