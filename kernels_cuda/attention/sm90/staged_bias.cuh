// A 16-bit bias that reaches a warp's scores through shared memory, by TMA and ldmatrix. Beside a MatrixFragment, whose
// place it takes, it needs no exchange between lanes and holds no registers while it is on its way.
//
// Constants: Bias.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/register_operand.cuh"
#include "attention/fragment.cuh"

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
    held_.load(Block{buffers_.data()});
  }

  DEVICE float at(int i) const { return unpack<Bias>(held_.words[i / 2], i % 2); }

 private:
  Buffers buffers_;
  RegisterOperand<2 * N> held_;
};
