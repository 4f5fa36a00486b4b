// Turns a raw score into a probability. This is the one place for every option that changes or hides a score.
//
//   qk --scale, soft cap, score_mod, bias--> x --minus row_max or lse--> exponent --exp2--> P
//
// The true score is the transformed score x times a positive unit, which the exponent's multiply-add applies for free:
// with no options, x is qk itself and the unit is the scale. A bias, a score_mod or a very large soft cap can make
// scores so large that this would round their differences away. So with HAS_UNBOUNDED_SCORES the unit is 1, and the
// subtraction comes first. With SCALES_FIRST the scale is traced or extreme, so it multiplies qk and is not the unit.
//
// TRANSFORMS_QK says that x differs from qk, and HAS_SLOPE that a nonlinear function lies between them.
//
// Constants: Element, and all that jaxattn/_backends/common/score_options.py defines.
#pragma once

#include "attention/block_list.cuh"
#include "attention/block_table.cuh"
#include "attention/column_votes.cuh"
#include "attention/dropout.cuh"
#include "attention/fragment.cuh"
#include "attention/packed_bias.cuh"
#include "attention/per_key_bias.cuh"
#include "attention/repair/flag.cuh"
#include "attention/row_max.cuh"
#include "attention/row_stats.cuh"
#include "attention/score_params.cuh"
#include "modifiers/scalar.cuh"

// The generated constants.cuh defines these if the call has the modifier. `captured` is a Scores, and a slope is the
// derivative of the result by `score`.
template <typename Captured>
float score_mod(const Captured& captured, float score, int batch, int head, int q_pos, int kv_pos);
template <typename Captured>
float score_mod_with_slope(const Captured& captured, float score, int batch, int head, int q_pos, int kv_pos,
                           float& slope);
template <typename Captured>
bool mask_mod(const Captured& captured, int batch, int head, int q_pos, int kv_pos);

// Whether P is just exp(scale qk - lse), without dropout.
constexpr bool IS_PLAIN_SOFTMAX = !TRANSFORMS_QK && !HAS_DROPOUT;
// Whether the factor that turns dP - delta into dS is P itself, so that a backward kernel need not keep both.
constexpr bool DS_FACTOR_IS_P = !HAS_SLOPE && !HAS_DROPOUT;
// Whether a partial block needs a test of each pair, the third layer of masking; see mask.cuh.
constexpr bool HAS_ELEMENT_MASK = HAS_MASK || HAS_SEGMENTS || HAS_MASK_MOD || HAS_BLOCK_MASK;
// Whether that includes a mask for which `hide` has no quicker test than one of each pair by itself.
constexpr bool HAS_PAIR_MASK = (HAS_MASK && !MASK_IS_PER_KEY) || HAS_MASK_MOD;
// Whether a few tokens may see, or be seen by, many more than the rest.
constexpr bool MAY_HAVE_GLOBAL_TOKENS = HAS_MASK_MOD || HAS_BLOCK_MASK;
// A modifier may give NaN for a padded row.
constexpr bool BACKWARD_HIDES_PADDED_QUERIES = HAS_LENGTHS || HAS_UNBOUNDED_SCORES;

// The result of the online softmax for one row, which the forward pass's epilogue applies.
struct RowResult {
  float factor;  // Normalizes the accumulated output. It is 0 if the row saw no key.
  float lse;
  float lse_lo;     // The rounding error of lse.
  float max_logit;  // The largest score that the RowMax observed, with WRITES_MAX_LOGIT.
};

template <int N, bool TRANSPOSED, bool IS_PER_KEY = BIAS_IS_PER_KEY, bool IS_PACKED = BIAS_IS_PACKED>
struct BiasFragment : MatrixFragment<Bias, N, TRANSPOSED> {};
template <int N, bool TRANSPOSED>
struct BiasFragment<N, TRANSPOSED, true, false> : PerKeyFragment<Bias, N, TRANSPOSED> {};
template <int N, bool TRANSPOSED>
struct BiasFragment<N, TRANSPOSED, false, true> : PackedFragment<Bias, N, TRANSPOSED> {};

// What a Scores reads from device memory for its sequence and head. A kernel that makes a Scores in every step can keep
// these, so that no GEMM waits for their loads.
struct HeadTerms {
  int batch_index = 0, head_index = 0, kv_offset = 0;
  float scale;
  DropoutHash dropout;

  // The softmax scale, by which the epilogue must multiply dQ and dK.
  static DEVICE float scale_of(const ScoreParams& p, int batch) {
    return SCALES_FIRST && p.scales ? load_constant(p.scales + batch) : p.scale;
  }

  static DEVICE HeadTerms of(const ScoreParams& p, int batch, int head) {
    HeadTerms terms;
    if constexpr (HAS_SCORE_MOD || HAS_MASK_MOD || HAS_DROPOUT) {
      terms.batch_index = p.batch_index ? load_constant(p.batch_index + batch) : 0;
      terms.head_index = p.head_index ? load_constant(p.head_index + (i64(batch) * p.heads + head)) : 0;
    }
    if constexpr (HAS_DROPOUT) {
      terms.dropout = {load_constant(p.dropout_seeds + 2 * batch), load_constant(p.dropout_seeds + 2 * batch + 1)};
      if (!BROADCASTS_DROPOUT) terms.dropout.absorb(terms.batch_index);
      if (!BROADCASTS_DROPOUT) terms.dropout.absorb(terms.head_index);
    }
    if constexpr (HAS_KV_OFFSET) terms.kv_offset = load_constant(p.kv_offsets + batch);
    terms.scale = scale_of(p, batch);
    return terms;
  }
};

// Applies the score options for one head of one sequence. The constructor starts a few loads, so call it ahead of a
// wait. Queries and keys are named by their rows in the arrays, which must not be negative.
class Scores {
 public:
  const ScoreParams& p;
  const Mask mask;

  DEVICE Scores(const ScoreParams& p, SeqInfo seq, int batch, int head, HeadTerms terms)
      : p(p), mask{p.mask, seq}, batch_(batch), head_(head), terms_(terms) {}
  DEVICE Scores(const ScoreParams& p, SeqInfo seq, int batch, int head)
      : Scores(p, seq, batch, head, HeadTerms::of(p, batch, head)) {}
  DEVICE Scores(const ScoreParams& p, int batch, int head) : Scores(p, Mask::of(p.mask, batch).seq, batch, head) {}

  // ---------------------------------------------------------------- one score

  // The batch index and the head that modifiers and dropout see. Under vmap or sharding they differ from the kernel's.
  DEVICE int batch_index() const { return terms_.batch_index; }
  DEVICE int head_index() const { return terms_.head_index; }

  // The positions that modifiers and dropout see.
  DEVICE int q_pos(int query) const { return mask.position(query) + terms_.kv_offset; }
  DEVICE int kv_pos(int key) const { return key + terms_.kv_offset; }

  DEVICE BlockTable block_table() const { return {head_matrix_of<u8>(p.block_table, batch_, head_)}; }
  DEVICE HeadMatrix<u8> dense_mask() const { return head_matrix_of<u8>(p.keep, batch_, head_); }
  DEVICE HeadMatrix<Bias> bias() const { return head_matrix_of<Bias>(p.bias, batch_, head_); }

  // Whether the block table, the dense mask, the segment ids and the mask_mod all keep a pair. The Mask's range and the
  // bias are not tested. Rows past the end of the arrays are safe to ask about.
  DEVICE bool keeps_pair(int query, int key) const {
    bool kept = pair_masks_keep(query, key);
    if constexpr (HAS_BLOCK_MASK) kept &= block_table().keeps(query, key);
    if constexpr (HAS_MASK && MASK_IS_PER_KEY) kept &= dense_mask().at(query, key) != 0;
    if constexpr (HAS_SEGMENTS) kept &= q_segment(query) == kv_segment(key);
    return kept;
  }
  DEVICE Segment q_segment(int query) const {
    return load_constant(p.q_segments + i64(batch_) * p.mask.q_len + min(query, p.mask.q_len - 1));
  }
  DEVICE Segment kv_segment(int key) const {
    return load_constant(p.kv_segments + i64(batch_) * p.mask.kv_len + min(key, p.mask.kv_len - 1));
  }

  DEVICE bool dropout_keeps(int query, int key) const {
    return !HAS_DROPOUT || terms_.dropout.draw(q_pos(query), kv_pos(key)) >= p.dropout_threshold;
  }
  // Applies dropout and its gain to an element of P or dP in the backward pass. The forward pass leaves the gain to
  // `finish`.
  DEVICE float dropped(float x, int query, int key) const {
    return !HAS_DROPOUT ? x : dropout_keeps(query, key) ? x * p.dropout_gain : 0.f;
  }

  // Returns x after the scale and the soft cap, as a score_mod gets it. `slope` is as for `transform`.
  DEVICE float capped(float qk, float& slope) const {
    float x = TRANSFORMS_QK ? qk * terms_.scale : qk;
    slope = 1.f;
    if constexpr (HAS_SOFT_CAP) {
      // The approximate instruction's error, 2^-11, is small only beside bfloat16's.
      const float ratio = qk * (terms_.scale * p.inverse_soft_cap);
      x = is_same<Element, bf16> ? fast_tanh(ratio) : precise_tanh(ratio);
      slope = fmaf(-x, x, 1.f);
      if (HAS_UNBOUNDED_SCORES) x *= p.soft_cap;
    }
    return x;
  }

  // Returns the transformed score x. `slope` gets the derivative of the true score by the scaled qk.
  template <bool WANTS_SLOPE>
  DEVICE float transform(float qk, float bias, int query, int key, float& slope) const {
    float x = capped(qk, slope);
    if constexpr (HAS_SCORE_MOD) {
      float mod_slope = 1.f;
      x = WANTS_SLOPE
              ? score_mod_with_slope(*this, x, batch_index(), head_index(), q_pos(query), kv_pos(key), mod_slope)
              : score_mod(*this, x, batch_index(), head_index(), q_pos(query), kv_pos(key));
      slope *= mod_slope;
    }
    // A bias of minus infinity hides a score even where the modifier is undefined.
    return !HAS_BIAS ? x : HAS_SCORE_MOD && bias == minus_infinity() ? bias : x + bias;
  }
  DEVICE float transform(float qk, float bias, int query, int key) const {
    float unused;
    return transform<false>(qk, bias, query, key, unused);
  }

  // Ends a row's online softmax, and adds its sink. `row_sum` is the sum of its unnormalized P before dropout.
  template <typename Max>
  DEVICE RowResult finish(const Max& row_max, float row_sum) const {
    const float sink_logit = HAS_SINKS ? load_constant(p.sinks + flat_head()) : minus_infinity();
    const float max_logit = row_sum == row_sum ? row_max.max_logit(p) : row_sum;  // A maximum passes over NaN.
    const bool is_empty = row_sum == 0.f;  // A branch here would hold up the scaling of the output.
    float factor = (HAS_DROPOUT ? p.dropout_gain : 1.f) * row_max.correction(), peak = row_max.score(p);
    row_sum *= row_max.correction();
    if constexpr (HAS_SINKS) {
      const float sink = min_or_nan(sink_logit, LARGEST_FLOAT);
      const float raised = fmaxf(peak, sink), decay = fast_exp2((peak - raised) * LOG2_E);
      row_sum = fmaf(row_sum, decay, fast_exp2((sink - raised) * LOG2_E));
      factor *= decay;
      peak = raised;
    }
    const float log_sum = fast_log2(row_sum), lse = fmaf(log_sum, LN_2, peak);
    factor *= fast_reciprocal(row_sum);
    const float lse_lo = fmaf(log_sum, LN_2, peak - lse), lse_with_sink = HAS_SINKS ? max_or_nan(lse, sink_logit) : lse;
    return {is_empty ? 0.f : factor, is_empty ? sink_logit : lse_with_sink, is_empty ? 0.f : lse_lo, max_logit};
  }

  // The base-2 exponent of P in the backward pass. An unbounded score may come out an ulp higher than it did in the
  // forward pass, so its exponent is clamped to 0.
  DEVICE float exponent(float x, const RowStats& row) const {
    return HAS_UNBOUNDED_SCORES ? min_or_nan(fmaf(x - row.lse, LOG2_E, -row.lse_lo), 0.f)
                                : fmaf(x, p.unit_log2, -row.lse);
  }

  // ---------------------------------------------------------------- a fragment of N scores

  template <int N, bool TRANSPOSED>
  DEVICE void load_bias(BiasFragment<N, TRANSPOSED>& fragment, FragmentOrigin<TRANSPOSED> origin) const {
    const BroadcastTensor& from = BIAS_IS_PACKED ? p.packed_bias[TRANSPOSED] : p.bias;
    if constexpr (HAS_BIAS) fragment.load(head_matrix_of<Bias>(from, batch_, head_), origin);
  }

  // For the forward pass: transforms raw scores in place, and sets the hidden ones to minus infinity.
  template <int N, typename LoadedBias>
  DEVICE void evaluate(float (&s)[N], LoadedBias& bias, FragmentOrigin<false> origin, BlockKind kind) const {
    if constexpr (HAS_BIAS) bias.arrange();
    if constexpr (TRANSFORMS_QK) {
#pragma unroll
      for (int i = 0; i < N; ++i) s[i] = transform(s[i], HAS_BIAS ? bias.at(i) : 0.f, origin.query(i), origin.key(i));
    }
    hide<HAS_LENGTHS>(s, origin, kind);
  }

  // For the backward pass: writes P, before dropout, to `probs`, and turns each raw score into the factor that
  // multiplies dropped(dP) - delta to give dS. `stats_of(i)` gives the RowStats of element i's query. This dS is the
  // gradient by the scaled qk or, without WITH_SLOPE, by the final score, as a bias's gradient needs.
  // Without MAY_HIDE, the caller knows that `hides_any` is false.
  template <bool WITH_SLOPE = true, bool MAY_HIDE = true, int N, bool TRANSPOSED, typename StatsOf>
  DEVICE void recompute_probs(float (&s)[N], float (&probs)[N], BiasFragment<N, TRANSPOSED>& bias,
                              FragmentOrigin<TRANSPOSED> origin, BlockKind kind, StatsOf stats_of) const {
    if constexpr (HAS_BIAS) bias.arrange();
    if constexpr (MAY_HIDE) hide<BACKWARD_HIDES_PADDED_QUERIES>(s, origin, kind);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int query = origin.query(i), key = origin.key(i);
      const RowStats row = stats_of(i);
      float slope;
      const float log2_prob =
          exponent(transform<WITH_SLOPE>(s[i], HAS_BIAS ? bias.at(i) : 0.f, query, key, slope), row);
      const float prob = MAY_HIDE && TRANSFORMS_QK && s[i] == minus_infinity() ? 0.f : fast_exp2(log2_prob);
      const bool slope_may_be_nan = HAS_SLOPE && (HAS_UNBOUNDED_SCORES || SCALES_FIRST);  // A hidden qk is infinite.
      probs[i] = prob;
      s[i] = !WITH_SLOPE || (slope_may_be_nan && prob == 0.f) ? prob : prob * slope;
    }
  }

  // Whether `recompute_probs` may find any of a fragment's scores masked.
  template <int N, bool TRANSPOSED>
  DEVICE bool hides_any(FragmentOrigin<TRANSPOSED> origin, BlockKind kind) const {
    return crosses_range<BACKWARD_HIDES_PADDED_QUERIES, N>(origin) || (HAS_PREPASS && kind.is_partial());
  }

  // Whether the Mask's range may hide any of a fragment's scores.
  template <bool HIDES_PADDED_QUERIES, int N, bool TRANSPOSED>
  DEVICE bool crosses_range(FragmentOrigin<TRANSPOSED> origin) const {
    const Span rows = {origin.warp_row, origin.warp_row + 16};
    const Span columns = {origin.warp_column, origin.warp_column + 2 * N};
    return mask.is_partial<HIDES_PADDED_QUERIES>(TRANSPOSED ? columns : rows, TRANSPOSED ? rows : columns);
  }

  // Sets a fragment's hidden scores to minus infinity: first by the Mask's range, then pair by pair in a partial block.
  template <bool HIDES_PADDED_QUERIES, int N, bool TRANSPOSED>
  DEVICE void hide(float (&s)[N], FragmentOrigin<TRANSPOSED> origin, BlockKind kind) const {
    if (crosses_range<HIDES_PADDED_QUERIES, N>(origin)) {
      if constexpr (TRANSPOSED) {
        mask.apply_transposed<HIDES_PADDED_QUERIES>(s, origin.row(), origin.column());
      } else {
        mask.apply<HIDES_PADDED_QUERIES>(s, origin.row(), origin.column());
      }
    }
    if (HAS_BLOCK_MASK && kind.is_partial()) block_table().hide(s, origin, kind);
    if (HAS_MASK && MASK_IS_PER_KEY && kind.is_partial()) hide_keys(s, dense_mask(), origin);
    if (HAS_SEGMENTS && kind.is_partial()) {
      hide_other_segments(
          s, origin, [&](int row) { return TRANSPOSED ? kv_segment(row) : q_segment(row); },
          [&](int column) { return TRANSPOSED ? q_segment(column) : kv_segment(column); });
    }
    if (HAS_PAIR_MASK && kind.is_partial()) {
      // With all the tests unrolled, their loads would take as many registers as the scores.
      constexpr int AT_ONCE = N > 32 && N <= 64 && N % 16 == 0 ? 16 : N;
      if constexpr (AT_ONCE == N) {
#pragma unroll
        for (int i = 0; i < N; ++i) s[i] = pair_masks_keep(origin.query(i), origin.key(i)) ? s[i] : minus_infinity();
      } else {
        u64 kept = 0;
#pragma unroll 1
        for (int first = 0; first < N; first += AT_ONCE) {
          // The AND changes nothing, but tells the compiler that a mask_mod's arrays get no negative index to wrap.
          const FragmentOrigin<TRANSPOSED> moved = {origin.warp_row, (origin.warp_column + 2 * first) & 0x3fffffff};
          u32 bits = 0;
#pragma unroll
          for (int i = 0; i < AT_ONCE; ++i) bits |= pair_masks_keep(moved.query(i), moved.key(i)) ? 1 << i : 0;
          kept |= u64(bits) << first;
        }
#pragma unroll
        for (int i = 0; i < N; ++i) s[i] = kept >> i & 1 ? s[i] : minus_infinity();
      }
    }
  }

  // Reads an element of a captured array, for the modifiers' generated code.
  template <typename T, typename Index>
  DEVICE T read(int slot, Index index) const {
    const BatchedArray& array = p.captured[slot];
    const bool is_batched = CAPTURED_PER_BATCH >> slot & 1;
    return load_constant((is_batched ? batch_slice_of<T>(array, batch_) : static_cast<const T*>(array.data)) + index);
  }

 private:
  // Tests a pair against the masks that HAS_PAIR_MASK stands for.
  DEVICE bool pair_masks_keep(int query, int key) const {
    bool kept = true;
    if constexpr (HAS_MASK && !MASK_IS_PER_KEY) kept &= dense_mask().at(query, key) != 0;
    if constexpr (HAS_MASK_MOD) kept &= mask_mod(*this, batch_index(), head_index(), q_pos(query), kv_pos(key));
    return kept;
  }

  DEVICE i64 flat_head() const { return i64(batch_) * p.heads + head_; }

  int batch_, head_;
  HeadTerms terms_;
};
