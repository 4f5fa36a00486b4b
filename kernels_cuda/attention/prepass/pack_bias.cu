// Rearranges a bias into the order of attention/packed_bias.cuh. A warp takes 16 rows by 32 columns.
//
// Constants: Bias, ROWS_ARE_KEYS.
#include "attention/fragment.cuh"
#include "constants.cuh"

using Chunk = Vector<u32, 4>;
constexpr int N = 16, PER_CHUNK = sizeof(Chunk) / sizeof(Bias);

struct Params {
  const Bias* bias;  // [matrices, queries, keys]
  Chunk* packed;     // [matrices, row_tiles, column_tiles, chunks, lanes]
  u32 warps, row_tiles, column_tiles;
  int queries, keys;
};

KERNEL(THREADS, 4) jaxattn_attention_prepass_pack_bias(PARAMS(Params) p) {
  const u32 index = block_index() * (THREADS / 32) + warp_uniform(thread_index() / 32);
  if (index >= p.warps) return;
  const int column_tile = index % p.column_tiles, row_tile = index / p.column_tiles % p.row_tiles;
  const i64 matrix = index / p.column_tiles / p.row_tiles;
  MatrixFragment<Bias, N, ROWS_ARE_KEYS> fragment;
  fragment.load({p.bias + matrix * p.queries * p.keys, p.queries, p.keys}, {16 * row_tile, 2 * N * column_tile});
  fragment.arrange();
#pragma unroll
  for (int first = 0; first < N; first += PER_CHUNK) {
    Chunk chunk;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      if constexpr (PER_CHUNK == 4) {
        chunk.at[word] = bits_of(fragment.at(first + word));
      } else {
        chunk.at[word] = pack<Bias>(fragment.at(first + 2 * word), fragment.at(first + 2 * word + 1));
      }
    }
    p.packed[(u64(index) * N + first) / PER_CHUNK * 32 + lane_index()] = chunk;
  }
}
