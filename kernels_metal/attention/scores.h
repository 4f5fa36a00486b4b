// From a product of a query and a key to a score: the one place for every option that changes or hides one.
//
// Scores stay in natural units, and a row's peak is subtracted before anything multiplies them, so a bias as large as
// the largest float loses nothing.
//
// Constants: those that jaxattn/_backends/metal/score_options.py takes over from CUDA, as it does the parameters.
#pragma once

#include "attention/dropout.cuh"
#include "common/base.h"

// Each pointer is to one value for each batch item. Where it is null, the field below it serves all.
struct MaskParams {
  const device int* q_offsets;
  const device int* q_lengths;
  const device int* kv_lengths;
  int q_offset, q_len, kv_len;  // q_len and kv_len are also the sizes of the arrays.
  int left, right;              // The query at position p sees keys p - left to p + right.
};

// [items, heads, rows, columns]. Each of the last three may be 1.
struct BroadcastTensor {
  BatchedArray array;
  int heads, rows, columns;
};

// A pointer is null unless the call has that option.
struct ScoreParams {
  MaskParams mask;
  BroadcastTensor bias, keep;         // `keep` is the dense mask.
  const device Segment* q_segments;   // [batch, q_len]
  const device Segment* kv_segments;  // [batch, kv_len]
  const device float* scales;         // [batch], in place of `scale`
  const device float* sinks;          // [batch, heads]
  const device u32* dropout_seeds;    // [batch, 2]
  const device int* batch_index;      // [batch]: what modifiers and dropout call the item.
  const device int* head_index;       // [batch, heads]: likewise.
  BatchedArray captured[16];          // The modifiers' arrays.
  int has_left_edge, has_right_edge;  // Whether the window has that side. Causality is a right edge at 0.
  int heads;
  float scale, soft_cap;
  u32 dropout_threshold;
  float dropout_gain;  // 1 / (1 - rate)
};

constant constexpr float LARGEST_FLOAT = 3.4028234663852886e38f;
constant constexpr bool HAS_ELEMENT_MASK = HAS_MASK || HAS_SEGMENTS || HAS_MASK_MOD;

// Rows from `begin` up to, but without, `end`. An empty one is {0, 0}.
struct Span {
  int begin, end;
};

DEVICE Span span_of(int begin, int end) { return begin < end ? Span{begin, end} : Span{0, 0}; }
DEVICE bool holds(Span span, int row) { return row >= span.begin && row < span.end; }

// A softmax so far: the greatest score, and the sum of weights relative to it.
struct Running {
  float peak, total;
};

// A score's weight relative to a peak. Minus infinity less itself would be NaN.
DEVICE float relative_weight(float score, float peak) {
  return metal::exp2((score - (peak == minus_infinity() ? 0.0f : peak)) * LOG2_E);
}

// How a row of the forward pass ends.
struct RowResult {
  float factor;  // For what has been accumulated; 0 if the row saw no key.
  float lse;
  float lse_lo;  // What rounding took from lse.
};

// A score, and its derivative by the scaled product.
struct Sloped {
  float score, slope;
};

// The scores of one head of one batch item. Queries and keys are named by their rows in the arrays. Only `keys_seen_by`
// and `queries_seeing` may be asked about rows that are not there.
class Scores {
 public:
  // Rows from these on are padding. They may hold NaN, which a weight of zero would let through.
  int q_len, kv_len;
  float scale;

  DEVICE Scores(const thread ScoreParams& params, int batch, int head) : p_(&params), batch_(batch), head_(head) {
    q_len = p_->mask.q_lengths != nullptr ? p_->mask.q_lengths[batch] : p_->mask.q_len;
    kv_len = p_->mask.kv_lengths != nullptr ? p_->mask.kv_lengths[batch] : p_->mask.kv_len;
    scale = p_->scales != nullptr ? p_->scales[batch] : p_->scale;
    q_offset_ = p_->mask.q_offsets != nullptr ? p_->mask.q_offsets[batch] : p_->mask.q_offset;
    batch_index_ = p_->batch_index != nullptr ? p_->batch_index[batch] : 0;
    head_index_ = p_->head_index != nullptr ? p_->head_index[flat_head()] : 0;
    if (HAS_DROPOUT) {
      dropout_ = DropoutPattern(p_->dropout_seeds[2 * batch], p_->dropout_seeds[2 * batch + 1]);
      if (!SHARES_DROPOUT) dropout_.absorb(u32(batch_index_));
      if (!SHARES_DROPOUT) dropout_.absorb(u32(head_index_));
    }
  }

  // ---------------------------------------------------------------- ranges: causality, windows and lengths

  // The keys that any of `count` queries sees.
  DEVICE Span keys_seen_by(int first_query, int count) const {
    const int last = metal::min(first_query + count, q_len) - 1;
    const int begin = p_->has_left_edge != 0 ? metal::max(first_query + q_offset_ - p_->mask.left, 0) : 0;
    const int end = p_->has_right_edge != 0 ? metal::min(last + q_offset_ + p_->mask.right + 1, kv_len) : kv_len;
    return span_of(begin, last < first_query ? 0 : end);
  }

  // The queries that see any of `count` keys.
  DEVICE Span queries_seeing(int first_key, int count) const {
    const int last = metal::min(first_key + count, kv_len) - 1;
    const int begin = p_->has_right_edge != 0 ? metal::max(first_key - q_offset_ - p_->mask.right, 0) : 0;
    const int end = p_->has_left_edge != 0 ? metal::min(last - q_offset_ + p_->mask.left + 1, q_len) : q_len;
    return span_of(begin, last < first_key ? 0 : end);
  }

  // ---------------------------------------------------------------- one score

  // Whether the mask, the segments and the mask_mod keep it. The bias has its own say.
  DEVICE bool keeps_pair(int query, int key) const {
    if (HAS_MASK && element<u8>(p_->keep, query, key) == 0) return false;
    if (HAS_SEGMENTS &&
        p_->q_segments[i64(batch_) * p_->mask.q_len + query] != p_->kv_segments[i64(batch_) * p_->mask.kv_len + key]) {
      return false;
    }
#if HAS_MASK_MOD
    return mask_mod(*this, batch_index_, head_index_, query + q_offset_, key);
#else
    return true;
#endif
  }

  DEVICE float bias(int query, int key) const {
    return HAS_BIAS ? to_float(element<Bias>(p_->bias, query, key)) : 0.0f;
  }

  DEVICE bool bias_keeps(int query, int key) const { return !HAS_BIAS || bias(query, key) != minus_infinity(); }

  DEVICE Sloped evaluate(float product, int query, int key) const {
    Sloped x = {product * scale, 1.0f};
    if (HAS_SOFT_CAP) {
      const float squashed = metal::precise::tanh(x.score / p_->soft_cap);
      x = Sloped{squashed * p_->soft_cap, 1.0f - squashed * squashed};
    }
#if HAS_SCORE_MOD
    float outer;
    x.score = score_mod_with_slope(*this, x.score, batch_index_, head_index_, query + q_offset_, key, outer);
    x.slope *= outer;
#endif
    if (HAS_BIAS) x.score += bias(query, key);
    return x;
  }

  // A weight or its cotangent, after dropout. Any row may be asked about.
  DEVICE float dropped(float x, int query, int key) const {
    if (!HAS_DROPOUT) return x;
    return dropout_.draw(u32(query + q_offset_), u32(key)) >= p_->dropout_threshold ? x * p_->dropout_gain : 0.0f;
  }

  // ---------------------------------------------------------------- one row

  DEVICE RowResult finish(Running row) const {
    const float logit = HAS_SINKS ? p_->sinks[flat_head()] : minus_infinity();
    if (row.total == 0.0f) return RowResult{0.0f, logit, 0.0f};
    const float sink = logit > LARGEST_FLOAT ? LARGEST_FLOAT : logit;
    const float peak = metal::fmax(row.peak, sink), decay = relative_weight(row.peak, peak);
    const float total = row.total * decay + relative_weight(sink, peak);
    const float log_total = metal::log(total), lse = peak + log_total;
    return RowResult{decay / total, logit > lse ? logit : lse, (peak - lse) + log_total};
  }

  // The head's number among those of all batch items.
  DEVICE i64 flat_head() const { return i64(batch_) * p_->heads + head_; }

  // For the modifiers' code: an element of a captured array.
  template <typename T, typename Index>
  DEVICE T read(int slot, Index index) const {
    return load(batch_slice_of<T>(p_->captured[slot], batch_) + index);
  }

 private:
  // Clamping broadcasts an axis of size 1.
  template <typename T>
  DEVICE T element(BroadcastTensor planes, int query, int key) const {
    const i64 row = i64(metal::min(head_, planes.heads - 1)) * planes.rows + metal::min(query, planes.rows - 1);
    return load(batch_slice_of<T>(planes.array, batch_) + row * planes.columns + metal::min(key, planes.columns - 1));
  }

  const thread ScoreParams* p_;
  int batch_, head_;
  int q_offset_, batch_index_, head_index_;
  DropoutPattern dropout_;
};
