// From a product of a query and a key to a weight: the one place for every option that changes or hides a score.
//
//   product --scale, soft cap, score_mod, bias--> value --minus a reference--> exponent --exp2--> weight
//
// A score is its value times a positive unit, which the exponent's multiply-add applies for free: with no options the
// value is the product itself and the unit is the scale. A bias, a score_mod or a huge cap may be so large that this
// would round the differences between scores away, so with HAS_UNBOUNDED_SCORES the unit is 1 and the subtraction comes
// first.
//
// Constants: those of mask.cuh and block_list.cuh, and all that jaxattn/_backends/common/score_options.py defines.
#pragma once

#include "attention/block_list.cuh"
#include "attention/dropout.cuh"
#include "attention/fragment.cuh"
#include "attention/repair/flag.cuh"
#include "attention/row_stats.cuh"
#include "modifiers/scalar.cuh"

// The constants define these where the call has the modifier. `captured` is a Scores.
template <typename Captured>
float score_mod(const Captured& captured, float score, int batch, int head, int q_pos, int kv_pos);
template <typename Captured>
float score_mod_with_slope(const Captured& captured, float score, int batch, int head, int q_pos, int kv_pos,
                           float& slope);
template <typename Captured>
bool mask_mod(const Captured& captured, int batch, int head, int q_pos, int kv_pos);

// A pointer is null unless the call has that option.
struct ScoreParams {
  MaskParams mask;
  BroadcastTensor bias, keep;               // `keep` is the dense mask.
  const Segment *q_segments, *kv_segments;  // [batch, q_len] and [batch, kv_len]
  const float* scales;                      // [batch], in place of `scale`
  const float* sinks;                       // [batch, heads]
  const u32* dropout_seeds;                 // [batch, 2]
  const int *batch_index, *head_index;      // [batch] and [batch, heads]: what modifiers and dropout call them.
  BatchedArray captured[16];                // The modifiers' arrays.
  u32* repair_flag;                         // With a pattern; see attention/repair/flag.cuh.
  int heads;
  float scale, soft_cap, inverse_soft_cap;
  float unit_log2;  // The unit times log2(e).
  u32 dropout_threshold;
  float dropout_gain;  // 1 / (1 - rate)
};

constexpr bool CHANGES_PRODUCTS = HAS_UNBOUNDED_SCORES || HAS_SOFT_CAP || SCALES_FIRST;
// The weights are exp(scale q.k - lse), and none is dropped.
constexpr bool PLAIN_WEIGHTS = !CHANGES_PRODUCTS && !HAS_DROPOUT;
constexpr bool HAS_ELEMENT_MASK = HAS_MASK || HAS_SEGMENTS || HAS_MASK_MOD;

// What the forward pass measures a row's weights against: one of its values, at or near the largest.
//
// An exponent is one multiply-add, value * unit - offset. The offset is a rounded product, so the reference's own
// exponent is that rounding error in place of 0. Up to 2^28 it is at most 8, which all the row's weights share. A
// larger reference gets a power of two as its unit instead, which makes the product exact. The wrong unit does no harm
// there, since unequal scores of that size are too far apart for the lower one to have any weight.
class RowMax {
 public:
  DEVICE bool has_seen_key() const { return offset_ != NO_MAX; }

  DEVICE float exponent(float value) const {
    return HAS_UNBOUNDED_SCORES ? (value - offset_) * LOG2_E : fmaf(value, unit_, -offset_);
  }

  // Whether the value's exponent is above `headroom`, give or take that rounding error.
  DEVICE bool is_below(float value, float headroom) const {
    return HAS_UNBOUNDED_SCORES ? exponent(value) > headroom : value * unit_ > offset_ + headroom;
  }

  // Moves to `value` if that is higher. Returns the factor for the weights so far.
  DEVICE float raise_to(float value, const ScoreParams& p) {
    const float before = offset_;
    if constexpr (HAS_UNBOUNDED_SCORES) {
      offset_ = fmaxf(before, value);
      return fast_exp2((before - offset_) * LOG2_E);
    }
    if constexpr (HAS_SOFT_CAP) {  // It keeps the offset small.
      offset_ = fmaxf(before, value * p.unit_log2);
      unit_ = p.unit_log2;
      return fast_exp2(before - offset_);
    }
    const float unit = unit_for(value, p);
    const bool rises = value * unit_ > before, changes_unit = rises && unit != unit_;
    offset_ = rises ? value * unit : before;
    unit_ = rises ? unit : unit_;
    return changes_unit ? 0.f : fast_exp2(before - offset_);
  }

  DEVICE float score(const ScoreParams& p) const {
    if (HAS_UNBOUNDED_SCORES || HAS_SOFT_CAP) return HAS_UNBOUNDED_SCORES ? offset_ : offset_ * LN_2;
    const float ratio = float_of((2u * 127 << 23) - bits_of(unit_)) * p.unit_log2;  // If the unit is a power of two.
    return offset_ * ((unit_ == p.unit_log2 ? 1.f : ratio) * LN_2);
  }

 private:
  // The lesser of `unit_log2` and 2^27 over the value's binade.
  static DEVICE float unit_for(float value, const ScoreParams& p) {
    const u32 inverse = ~bits_of(value) & 0x7f800000;
    // Two ways to one number. With the other way, ptxas makes that dtype's portable kernel 2 to 4% slower.
    if (sizeof(Element) == 4) return float_of(min(bits_of(p.unit_log2), inverse + (26u << 23)));
    return fminf(p.unit_log2, float_of(inverse) * 0x1p26f);
  }

  float offset_ = NO_MAX;
  float unit_ = 0x1p-100f;  // Small enough at first that any value rises above the offset.
};

// How a row of the forward pass ends.
struct RowResult {
  float factor;  // For what has been accumulated; 0 if the row saw no key.
  float lse;
  float lse_lo;  // What rounding took from lse.
};

template <int N, bool TRANSPOSED>
using BiasFragment = MatrixFragment<Bias, N, TRANSPOSED>;

// The scores of one head of one batch item. Making one starts a few loads, so make it ahead of a wait.
// Queries and keys are named by their rows in the arrays, which must not be negative.
class Scores {
 public:
  const ScoreParams& p;
  const Mask mask;

  DEVICE Scores(const ScoreParams& p, SeqInfo seq, int batch, int head)
      : p(p), mask{p.mask, seq}, batch_(batch), head_(head) {
    if constexpr (HAS_SCORE_MOD || HAS_MASK_MOD || HAS_DROPOUT) {
      batch_index_ = p.batch_index ? load_constant(p.batch_index + batch) : 0;
      head_index_ = p.head_index ? load_constant(p.head_index + flat_head()) : 0;
    }
    if constexpr (HAS_DROPOUT) {
      dropout_ = {load_constant(p.dropout_seeds + 2 * batch), load_constant(p.dropout_seeds + 2 * batch + 1)};
      if (!SHARES_DROPOUT) dropout_.absorb(batch_index_);
      if (!SHARES_DROPOUT) dropout_.absorb(head_index_);
    }
    scale_ = scale_of(p, batch);
  }
  DEVICE Scores(const ScoreParams& p, int batch, int head) : Scores(p, Mask::of(p.mask, batch).seq, batch, head) {}

  // What dQ and dK must be multiplied by at the end.
  static DEVICE float scale_of(const ScoreParams& p, int batch) {
    return SCALES_FIRST && p.scales ? load_constant(p.scales + batch) : p.scale;
  }

  // ---------------------------------------------------------------- one score

  // What the modifiers call them.
  DEVICE int batch_index() const { return batch_index_; }
  DEVICE int head_index() const { return head_index_; }

  DEVICE HeadMatrix<Bias> bias() const { return head_matrix_of<Bias>(p.bias, batch_, head_); }

  // Whether the pattern keeps a score; the range and the bias have their own say. Any row may be asked about.
  DEVICE bool keeps_pair(int query, int key) const {
    bool kept = true;
    if constexpr (HAS_MASK) kept &= head_matrix_of<u8>(p.keep, batch_, head_).at(query, key) != 0;
    if constexpr (HAS_SEGMENTS) kept &= q_segment(query) == kv_segment(key);
    if constexpr (HAS_MASK_MOD) kept &= mask_mod(*this, batch_index_, head_index_, mask.position(query), key);
    return kept;
  }
  DEVICE Segment q_segment(int query) const {
    return load_constant(p.q_segments + i64(batch_) * p.mask.q_len + min(query, p.mask.q_len - 1));
  }
  DEVICE Segment kv_segment(int key) const {
    return load_constant(p.kv_segments + i64(batch_) * p.mask.kv_len + min(key, p.mask.kv_len - 1));
  }

  DEVICE bool dropout_keeps(int query, int key) const {
    return !HAS_DROPOUT || dropout_.draw(mask.position(query), key) >= p.dropout_threshold;
  }
  // For the backward pass, on a weight or its cotangent. The forward pass leaves the gain to `finish`.
  DEVICE float dropped(float x, int query, int key) const {
    return !HAS_DROPOUT ? x : dropout_keeps(query, key) ? x * p.dropout_gain : 0.f;
  }

  // `slope` is the derivative of the score by the scaled product.
  template <bool WANTS_SLOPE>
  DEVICE float value(float product, float bias, int query, int key, float& slope) const {
    float x = CHANGES_PRODUCTS ? product * scale_ : product;
    slope = 1.f;
    if constexpr (HAS_SOFT_CAP) {
      // The approximate instruction's error, 2^-11, is small only beside bfloat16's.
      const float ratio = product * (scale_ * p.inverse_soft_cap);
      x = is_same<Element, bf16> ? fast_tanh(ratio) : precise_tanh(ratio);
      slope = fmaf(-x, x, 1.f);
      if (HAS_UNBOUNDED_SCORES) x *= p.soft_cap;
    }
    if constexpr (HAS_SCORE_MOD) {
      float outer = 1.f;
      x = WANTS_SLOPE ? score_mod_with_slope(*this, x, batch_index_, head_index_, mask.position(query), key, outer)
                      : score_mod(*this, x, batch_index_, head_index_, mask.position(query), key);
      slope *= outer;
    }
    // A bias of minus infinity hides a score even where the modifier is undefined.
    return !HAS_BIAS ? x : HAS_SCORE_MOD && bias == minus_infinity() ? bias : x + bias;
  }
  DEVICE float value(float product, float bias, int query, int key) const {
    float unused;
    return value<false>(product, bias, query, key, unused);
  }

  // `total` is the row's sum of weights before dropout.
  DEVICE RowResult finish(const RowMax& reference, float total) const {
    const float logit = HAS_SINKS ? load_constant(p.sinks + flat_head()) : minus_infinity();
    const bool is_empty = total == 0.f;  // A branch here would hold up the scaling of the output.
    float factor = HAS_DROPOUT ? p.dropout_gain : 1.f, peak = reference.score(p);
    if constexpr (HAS_SINKS) {
      const float sink = min_or_nan(logit, LARGEST_FLOAT);
      const float raised = fmaxf(peak, sink), decay = fast_exp2((peak - raised) * LOG2_E);
      total = fmaf(total, decay, fast_exp2((sink - raised) * LOG2_E));
      factor *= decay;
      peak = raised;
    }
    const float log_total = fast_log2(total), lse = fmaf(log_total, LN_2, peak);
    factor *= fast_reciprocal(total);
    const float rest = fmaf(log_total, LN_2, peak - lse), whole = HAS_SINKS ? max_or_nan(lse, logit) : lse;
    return {is_empty ? 0.f : factor, is_empty ? logit : whole, is_empty ? 0.f : rest};
  }

  // The exponent of a value's weight in the backward pass. A huge value may come out an ulp higher than it did in the
  // forward pass.
  DEVICE float exponent(float value, const RowStats& row) const {
    return HAS_UNBOUNDED_SCORES ? min_or_nan(fmaf(value - row.lse, LOG2_E, -row.lse_lo), 0.f)
                                : fmaf(value, p.unit_log2, -row.lse);
  }

  // ---------------------------------------------------------------- a fragment of N scores

  template <int N, bool TRANSPOSED>
  DEVICE void load_bias(BiasFragment<N, TRANSPOSED>& fragment, FragmentOrigin<TRANSPOSED> origin) const {
    if constexpr (HAS_BIAS) fragment.load(bias(), origin);
  }

  // The forward pass: turns products into values, and hidden ones into minus infinity.
  template <int N>
  DEVICE void evaluate(float (&s)[N], BiasFragment<N, false>& bias, FragmentOrigin<false> origin,
                       BlockKind kind) const {
    if constexpr (HAS_BIAS) bias.arrange();
    if constexpr (CHANGES_PRODUCTS) {
#pragma unroll
      for (int i = 0; i < N; ++i) s[i] = value(s[i], HAS_BIAS ? bias.at(i) : 0.f, origin.query(i), origin.key(i));
    }
    hide<HAS_LENGTHS>(s, origin, kind);
  }

  // The backward pass. Gives the weights that multiply d_out into dV, and turns each product into the factor by which
  // dropped(d_out.v) - delta is multiplied to give dS. `terms(i)` gives the RowStats of element i's query.
  // That dS is by the scaled product or, without WITH_SLOPE, by the finished score, as a bias's gradient is.
  template <bool WITH_SLOPE = true, int N, bool TRANSPOSED, typename Terms>
  DEVICE void weigh(float (&s)[N], float (&weights)[N], BiasFragment<N, TRANSPOSED>& bias,
                    FragmentOrigin<TRANSPOSED> origin, BlockKind kind, Terms terms) const {
    if constexpr (HAS_BIAS) bias.arrange();
    hide<HAS_LENGTHS || HAS_UNBOUNDED_SCORES>(s, origin, kind);  // A modifier may make NaN of a row that is not there.
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int query = origin.query(i), key = origin.key(i);
      const RowStats row = terms(i);
      float slope;
      const float x = exponent(value<WITH_SLOPE>(s[i], HAS_BIAS ? bias.at(i) : 0.f, query, key, slope), row);
      const float weight = CHANGES_PRODUCTS && s[i] == minus_infinity() ? 0.f : fast_exp2(x);
      weights[i] = dropped(weight, query, key);
      s[i] = !WITH_SLOPE || ((HAS_SCORE_MOD || HAS_SOFT_CAP) && weight == 0.f) ? weight : weight * slope;
    }
  }

  template <bool HIDES_PADDED_QUERIES, int N, bool TRANSPOSED>
  DEVICE void hide(float (&s)[N], FragmentOrigin<TRANSPOSED> origin, BlockKind kind) const {
    const Span rows = {origin.warp_row, origin.warp_row + 16};
    const Span columns = {origin.warp_column, origin.warp_column + 2 * N};
    if (mask.is_partial<HIDES_PADDED_QUERIES>(TRANSPOSED ? columns : rows, TRANSPOSED ? rows : columns)) {
      if constexpr (TRANSPOSED) {
        mask.apply_transposed<HIDES_PADDED_QUERIES>(s, origin.row(), origin.column());
      } else {
        mask.apply<HIDES_PADDED_QUERIES>(s, origin.row(), origin.column());
      }
    }
    if (HAS_ELEMENT_MASK && kind.is_partial()) {
      // With all the tests unrolled, their loads would take as many registers as the scores.
      constexpr int AT_ONCE = N > 32 && N <= 64 && N % 16 == 0 ? 16 : N;
      if constexpr (AT_ONCE == N) {
#pragma unroll
        for (int i = 0; i < N; ++i) s[i] = keeps_pair(origin.query(i), origin.key(i)) ? s[i] : minus_infinity();
      } else {
        u64 kept = 0;
#pragma unroll 1
        for (int first = 0; first < N; first += AT_ONCE) {
          const FragmentOrigin<TRANSPOSED> moved = {origin.warp_row, origin.warp_column + 2 * first};
          u32 bits = 0;
#pragma unroll
          for (int i = 0; i < AT_ONCE; ++i) bits |= keeps_pair(moved.query(i), moved.key(i)) ? 1 << i : 0;
          kept |= u64(bits) << first;
        }
#pragma unroll
        for (int i = 0; i < N; ++i) s[i] = kept >> i & 1 ? s[i] : minus_infinity();
      }
    }
  }

  // For the modifiers' code: an element of a captured array.
  template <typename T, typename Index>
  DEVICE T read(int slot, Index index) const {
    const BatchedArray& array = p.captured[slot];
    const bool per_item = CAPTURED_PER_BATCH >> slot & 1;
    return load_constant((per_item ? batch_slice_of<T>(array, batch_) : static_cast<const T*>(array.data)) + index);
  }

 private:
  DEVICE i64 flat_head() const { return i64(batch_) * p.heads + head_; }

  int batch_, head_;
  int batch_index_ = 0, head_index_ = 0;
  float scale_;
  DropoutPattern dropout_;
};
