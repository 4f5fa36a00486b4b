// Fills a CacheTile of Elements (kv_loader.cuh) from a float8 latent that has scales.
//
// A thread copies the float8 values of a 16-byte chunk into the start of that chunk, and their scale behind them. Once
// its own copies have landed, it dequantises the chunk in place, so no barrier is needed.
//
// Constants: HEAD_DIM, and those of decode/latent_scales.cuh.
#pragma once

#include "decode/kv_cache.cuh"
#include "decode/latent_scales.cuh"
#include "ptx/sm80.cuh"

// LANES threads share a token.
template <typename Tile, int LANES>
class ScaledLatent {
  static constexpr int CHUNK_COLUMNS = 16 / sizeof(Element), CHUNKS = Tile::HEAD_BYTES / 16;
  static constexpr int SCALE_AT = 8;

 public:
  // Starts to copy the sequence's or the pool's token `source` to the tile's `token`, or zeros if it is not `valid`.
  static DEVICE void load(Tile tile, int token, const KvCache& cache, int batch, i64 source, bool valid) {
    const e4m3* values = batch_slice_of<e4m3>(cache.key, batch) + source * HEAD_DIM;
    const float* scales = batch_slice_of<float>(cache.latent_scales, batch) + source * cache.scale_stride;
    for_own_chunks(tile, token, [&](u32 address, u32 column) {
      const bool exists = valid && column < HEAD_DIM;
      copy_async<CHUNK_COLUMNS>(address, values + column, exists);
      copy_async<4>(address + SCALE_AT, scales + column * SCALES_PER_TOKEN / (HEAD_DIM ? HEAD_DIM : 1), exists);
    });
  }

  static DEVICE void dequantize(Tile tile, int token) {
    for_own_chunks(tile, token, [](u32 address, u32) {
      const auto chunk = load_shared<Vector<u32, 4>>(address);
      store_shared(address, dequantize_chunk(chunk.at[0], chunk.at[1], float_of(chunk.at[SCALE_AT / 4])));
    });
  }

 private:
  template <typename Visitor>
  static DEVICE void for_own_chunks(Tile tile, int token, Visitor visit) {
#pragma unroll
    for (int first = 0; first < CHUNKS; first += LANES) {
      const u32 chunk = first + u32(thread_index()) % LANES;
      if (CHUNKS % LANES == 0 || chunk < CHUNKS) visit(tile.at(token, 16 * chunk), chunk * CHUNK_COLUMNS);
    }
  }
};
