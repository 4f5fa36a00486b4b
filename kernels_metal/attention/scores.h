// Turns a raw score, q.k, into a final score. Every option that changes or hides a score is applied here.
//
// Scores stay in natural-log units, and the row maximum is subtracted before they are converted to base 2, so a bias as
// large as the largest float loses nothing.
//
// Constants: Bias, Segment, HAS_BIAS, HAS_MASK, HAS_SEGMENTS, HAS_MASK_MOD, HAS_SCORE_MOD, HAS_SOFT_CAP, HAS_SINKS,
// HAS_DROPOUT, BROADCASTS_DROPOUT, HAS_BLOCK_MASK, TABLE_Q, TABLE_KV, and the modifiers' code. They and the parameters
// are a subset of CUDA's, which jaxattn/_backends/metal/score_options.py selects.
#pragma once

#include "attention/dropout.cuh"
#include "common/base.h"

// Causality, the sliding window and the sequence lengths. Each pointer is to an array [batch]. Where one is null, the
// matching scalar applies to every sequence.
struct MaskParams {
  const device int* q_offsets;
  const device int* q_lengths;
  const device int* kv_lengths;
  const device int* window_sides;  // [batch, 2], in place of `left` and `right`
  int q_offset, q_len, kv_len;     // q_len and kv_len are also the sizes of the arrays.
  int left, right;                 // The query at position p sees keys p - left to p + right.
};

// A bias or dense mask, [batch slices, heads, rows, columns]. An axis of size 1 is broadcast.
struct BroadcastTensor {
  BatchedArray array;
  int heads, rows, columns;
};

// A pointer is null unless the call has that option.
struct ScoreParams {
  MaskParams mask;
  BroadcastTensor bias, keep;           // `keep` is the dense mask.
  BroadcastTensor block_table;          // The caller's block_mask, with one entry for TABLE_Q queries by TABLE_KV keys.
  const device Segment* q_segments;     // [batch, q_len]
  const device Segment* kv_segments;    // [batch, kv_len]
  const device float* scales;           // [batch], in place of `scale`
  const device float* sinks;            // [batch, heads]
  const device u32* dropout_seeds;      // [batch, 2]
  const device int* batch_index;        // [batch]: the batch index that modifiers and dropout see.
  const device int* head_index;         // [batch, heads]: the head index that they see.
  const device int* kv_offsets;         // [batch]: what they see added to all positions.
  BatchedArray captured[16];            // The arrays that the modifiers capture.
  int has_left_bound, has_right_bound;  // Whether the window has that side. Causality is a right bound of 0.
  int heads;
  float scale, soft_cap;
  u32 dropout_threshold;  // Dropout keeps a probability whose random bits are at least this.
  float dropout_gain;     // 1 / (1 - rate)
};

constant constexpr float LARGEST_FLOAT = 3.4028234663852886e38f;
constant constexpr bool HAS_ELEMENT_MASK = HAS_MASK || HAS_SEGMENTS || HAS_MASK_MOD || HAS_BLOCK_MASK;

// The half-open range of rows [begin, end). An empty range is {0, 0}.
struct Range {
  int begin, end;
};

DEVICE Range range_of(int begin, int end) { return begin < end ? Range{begin, end} : Range{0, 0}; }
DEVICE bool contains(Range range, int row) { return row >= range.begin && row < range.end; }

// The state of one row's online softmax: the largest score so far, and the sum of exp(score - row_max).
struct SoftmaxState {
  float row_max, row_sum;
};

// Returns exp(score - row_max). A row_max of minus infinity counts as 0, because subtracting it from itself gives NaN.
DEVICE float shifted_exp(float score, float row_max) {
  return metal::exp2((score - (row_max == minus_infinity() ? 0.0f : row_max)) * LOG2_E);
}

// What the forward pass's epilogue needs for one row.
struct RowEpilogue {
  float factor;  // The factor that normalises the accumulated output; 0 if the row saw no key.
  float lse;
  float lse_lo;  // The rounding error of lse.
};

// A final score, and its derivative with respect to scale * q.k.
struct ScoreAndSlope {
  float score, slope;
};

// The scores of one head of one sequence. A `query` or `key` is a row's index in its array. Only `keys_seen_by`,
// `queries_seeing` and `apply_dropout` accept rows that are out of bounds.
class Scores {
 public:
  // This sequence's lengths. Later rows are padding and may hold NaN, which a probability of zero would let through.
  int q_len, kv_len;
  float scale;

  DEVICE Scores(const thread ScoreParams& params, int batch, int head) : p_(&params), batch_(batch), head_(head) {
    q_len = p_->mask.q_lengths != nullptr ? p_->mask.q_lengths[batch] : p_->mask.q_len;
    kv_len = p_->mask.kv_lengths != nullptr ? p_->mask.kv_lengths[batch] : p_->mask.kv_len;
    scale = p_->scales != nullptr ? p_->scales[batch] : p_->scale;
    q_offset_ = p_->mask.q_offsets != nullptr ? p_->mask.q_offsets[batch] : p_->mask.q_offset;
    kv_offset_ = p_->kv_offsets != nullptr ? p_->kv_offsets[batch] : 0;
    left_ = p_->mask.window_sides != nullptr ? p_->mask.window_sides[2 * batch] : p_->mask.left;
    right_ = p_->mask.window_sides != nullptr ? p_->mask.window_sides[2 * batch + 1] : p_->mask.right;
    batch_index_ = p_->batch_index != nullptr ? p_->batch_index[batch] : 0;
    head_index_ = p_->head_index != nullptr ? p_->head_index[flat_head()] : 0;
    if (HAS_DROPOUT) {
      dropout_ = DropoutHash(p_->dropout_seeds[2 * batch], p_->dropout_seeds[2 * batch + 1]);
      if (!BROADCASTS_DROPOUT) dropout_.absorb(u32(batch_index_));
      if (!BROADCASTS_DROPOUT) dropout_.absorb(u32(head_index_));
    }
  }

  // ---------------------------------------------------------------- causality, sliding window and lengths

  // The keys that any of `count` queries sees.
  DEVICE Range keys_seen_by(int first_query, int count) const {
    const int last = metal::min(first_query + count, q_len) - 1;
    const int begin = p_->has_left_bound != 0 ? metal::max(first_query + q_offset_ - left_, 0) : 0;
    const int end = p_->has_right_bound != 0 ? metal::min(last + q_offset_ + right_ + 1, kv_len) : kv_len;
    return range_of(begin, last < first_query ? 0 : end);
  }

  // The queries that see any of `count` keys.
  DEVICE Range queries_seeing(int first_key, int count) const {
    const int last = metal::min(first_key + count, kv_len) - 1;
    const int begin = p_->has_right_bound != 0 ? metal::max(first_key - q_offset_ - right_, 0) : 0;
    const int end = p_->has_left_bound != 0 ? metal::min(last - q_offset_ + left_ + 1, q_len) : q_len;
    return range_of(begin, last < first_key ? 0 : end);
  }

  // ---------------------------------------------------------------- one score

  // Whether the block table, the dense mask, the segment ids and the mask_mod all keep a score. `bias_keeps` checks the
  // bias.
  DEVICE bool keeps_pair(int query, int key) const {
    if (HAS_BLOCK_MASK && element<u8>(p_->block_table, query / TABLE_Q, key / TABLE_KV) == 0) return false;
    if (HAS_MASK && element<u8>(p_->keep, query, key) == 0) return false;
    if (HAS_SEGMENTS &&
        p_->q_segments[i64(batch_) * p_->mask.q_len + query] != p_->kv_segments[i64(batch_) * p_->mask.kv_len + key]) {
      return false;
    }
#if HAS_MASK_MOD
    return mask_mod(*this, batch_index_, head_index_, q_pos(query), kv_pos(key));
#else
    return true;
#endif
  }

  DEVICE float bias(int query, int key) const {
    return HAS_BIAS ? to_float(element<Bias>(p_->bias, query, key)) : 0.0f;
  }

  DEVICE bool bias_keeps(int query, int key) const { return !HAS_BIAS || bias(query, key) != minus_infinity(); }

  // Applies the scale, soft cap, score_mod and bias to a raw score, in that order.
  DEVICE ScoreAndSlope evaluate(float qk, int query, int key) const {
    ScoreAndSlope x = {qk * scale, 1.0f};
    if (HAS_SOFT_CAP) {
      const float squashed = metal::precise::tanh(x.score / p_->soft_cap);
      x = ScoreAndSlope{squashed * p_->soft_cap, 1.0f - squashed * squashed};
    }
#if HAS_SCORE_MOD
    float mod_slope;
    x.score = score_mod_with_slope(*this, x.score, batch_index_, head_index_, q_pos(query), kv_pos(key), mod_slope);
    x.slope *= mod_slope;
#endif
    if (HAS_BIAS) x.score += bias(query, key);
    return x;
  }

  // Applies dropout to an element of P or dP.
  DEVICE float apply_dropout(float x, int query, int key) const {
    if (!HAS_DROPOUT) return x;
    return dropout_.draw(u32(q_pos(query)), u32(kv_pos(key))) >= p_->dropout_threshold ? x * p_->dropout_gain : 0.0f;
  }

  // ---------------------------------------------------------------- one row

  // Adds the attention sink, if any, to a row's final softmax state, and computes the normaliser and log-sum-exp.
  DEVICE RowEpilogue finish(SoftmaxState softmax) const {
    const float logit = HAS_SINKS ? p_->sinks[flat_head()] : minus_infinity();
    if (softmax.row_sum == 0.0f) return RowEpilogue{0.0f, logit, 0.0f};
    const float sink = logit > LARGEST_FLOAT ? LARGEST_FLOAT : logit;
    const float row_max = metal::fmax(softmax.row_max, sink), rescale = shifted_exp(softmax.row_max, row_max);
    const float row_sum = softmax.row_sum * rescale + shifted_exp(sink, row_max);
    const float log_sum = metal::log(row_sum), lse = row_max + log_sum;
    return RowEpilogue{rescale / row_sum, logit > lse ? logit : lse, (row_max - lse) + log_sum};
  }

  // The head's flat index in [batch, heads].
  DEVICE i64 flat_head() const { return i64(batch_) * p_->heads + head_; }

  // Reads an element of a captured array. The modifiers' generated code calls it.
  template <typename T, typename Index>
  DEVICE T read(int slot, Index index) const {
    return load(batch_slice_of<T>(p_->captured[slot], batch_) + index);
  }

 private:
  // The positions that modifiers and dropout see.
  DEVICE int q_pos(int query) const { return query + q_offset_ + kv_offset_; }
  DEVICE int kv_pos(int key) const { return key + kv_offset_; }

  // Clamping broadcasts an axis of size 1.
  template <typename T>
  DEVICE T element(BroadcastTensor tensor, int query, int key) const {
    const i64 row = i64(metal::min(head_, tensor.heads - 1)) * tensor.rows + metal::min(query, tensor.rows - 1);
    return load(batch_slice_of<T>(tensor.array, batch_) + row * tensor.columns + metal::min(key, tensor.columns - 1));
  }

  const thread ScoreParams* p_;
  int batch_, head_;
  int q_offset_, kv_offset_, left_, right_, batch_index_, head_index_;
  DropoutHash dropout_;
};
