// Finds out whether the keys and values that the forward pass might skip are finite; see negligible_keys.cuh.
//
// A CTA takes CHECKED_KEYS keys of one sequence, in all heads. It reads them only if their block starts with a
// negligible key. Its warps share nothing, and each writes its own verdict.
//
// Constants: Element, Bias, BLOCK_KV.
#include "attention/prepass/negligible_keys.cuh"
#include "common/broadcast.cuh"
#include "constants.cuh"

using Chunk = Vector<u32, 4>;

// An array [batch, kv_len, chunks], whose last axis spans all heads.
struct KeyArray {
  const Chunk* data;
  int chunks;
};

struct Params {
  KeyArray arrays[3];
  BroadcastTensor bias;
  u8* verdicts;  // [batch, ceil(kv_len / CHECKED_KEYS), warps]: 1 if the warp read its share and found it finite.
  int kv_len;
};

static_assert(BLOCK_KV % CHECKED_KEYS == 0 && THREADS / 32 == sizeof(u64));

// Returns 0 for a word of finite values, and otherwise NaN.
DEVICE float times_zero(u32 word, float sum) {
  if constexpr (is_same<Element, float>) {
    return fmaf(float_of(word), 0.f, sum);
  } else {
    return fmaf(unpack<Element>(word, 0), 0.f, fmaf(unpack<Element>(word, 1), 0.f, sum));
  }
}

KERNEL(THREADS, 6) jaxattn_attention_prepass_check_negligible_keys(PARAMS(Params) p) {
  const u32 groups = ceil_div(p.kv_len, CHECKED_KEYS);
  const int batch = block_index() / groups, first = block_index() % groups * CHECKED_KEYS;
  bool is_wanted = false;
  for (int head = lane_index(); head < p.bias.heads; head += 32) {
    const float bias = to_float(head_matrix_of<Bias>(p.bias, batch, head).at(0, first - first % BLOCK_KV));
    is_wanted |= is_negligible(bias) && bias != minus_infinity();
  }
  is_wanted = any_in_warp(is_wanted);

  float probe = 0.f;
#pragma unroll
  for (const KeyArray& array : p.arrays) {
    const int count = is_wanted ? min(CHECKED_KEYS, p.kv_len - first) * array.chunks : 0;
    const Chunk* rows = array.data + (i64(batch) * p.kv_len + first) * array.chunks;
#pragma unroll 6
    for (int i = thread_index(); i < count; i += THREADS) {
      const Chunk chunk = load_constant(rows + i);
#pragma unroll
      for (u32 word : chunk.at) probe = times_zero(word, probe);
    }
  }
  const bool is_finite = !any_in_warp(probe != 0.f);
  if (lane_index() == 0) p.verdicts[u64(block_index()) * (THREADS / 32) + thread_index() / 32] = is_wanted && is_finite;
}
