// The two GEMMs with a streamed block B, which is the rows of `streamed` from `first` on:
//
//   NT: row tile = resident rows x B^T
//   NN: accumulator += row tile x B
//
// The matrix variant runs them on simdgroup_matrix. The scalar variant uses plain loops, and `masked_gemm_nn` for NN.
//
// Constants: USES_MATRICES, and those of arch/tile.h.
#pragma once

#include "arch/tile.h"

#if USES_MATRICES
#include "arch/mma_simdgroup.h"
#else
#include "arch/mma_scalar.h"
#endif

// The NT GEMM over all slices. It has barriers if SLICES > 1, so the whole threadgroup must call it together.
template <int WIDTH>
DEVICE RowTile gemm_nt(const thread Resident<WIDTH>& resident, Matrix<WIDTH> streamed, int first,
                       ThreadContext context) {
  return sum_over_slices(partial_gemm_nt(resident, streamed, first, origin_of(context)), context);
}

// One column group of the NN GEMM, in plain loops. It skips the lane's i-th element of `tile` if bit i of `skipped` is
// set; multiplying by zero instead would let NaN and infinity through. The whole SIMD group must call it together.
template <int WIDTH>
DEVICE float4 masked_gemm_nn(RowTile tile, u32 skipped, Matrix<WIDTH> streamed, int first, FragmentOrigin origin,
                             int group) {
  float4 sum = float4(0.0f);
  for (int peer = 0; peer < 4; ++peer) {  // The peers are the four lanes that share the row.
    const int lane_mask = (peer & 1) + (peer & 2) * 4;
    const u32 peer_skipped = u32(shuffle_xor(float(skipped), lane_mask));
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
      const float factor = shuffle_xor(tile.at[i], lane_mask);
      const Row<WIDTH> row = row_of(streamed, first + (tile_column(origin, i) ^ 2 * peer));
      if ((peer_skipped >> i & 1) == 0) sum += factor * columns_of(row, accumulator_column(origin, group));
    }
  }
  return sum;
}
