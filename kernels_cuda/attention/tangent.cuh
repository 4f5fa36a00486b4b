// The arithmetic of the tangent pass, which jax.jvp runs. All tangent kernels share it. With d for a tangent,
//
//   dS    = slope (scale (dQ K^T + Q dK^T) + d_scale Q K^T) + score_mod_tangent + d_bias
//   W     = P * dS,   where P is recomputed from the saved lse
//   d_lse = rowsum(W) + (the sink's probability) d_sink
//   d_out = dropout(W) V + dropout(P) dV - d_lse out
//
// W V nearly cancels d_lse out where one key dominates a row. So that term sums W as the GEMM sees it, after rounding.
//
// Constants: HAS_D_QUERY, HAS_D_KEY, HAS_D_VALUE, HAS_D_BIAS, HAS_D_SCALE, HAS_D_SINKS and HAS_D_CAPTURED, which say
// what has a tangent; VALUE_DIM, TRUE_FLOAT32, and those of scores.cuh.
#pragma once

#include "attention/scores.cuh"
#include "ptx/sm80.cuh"

// The generated constants.cuh defines this with HAS_D_CAPTURED. It returns the tangent that the score_mod's result has
// from its captured arrays, and reads the tangent of the array in slot n from slot CAPTURED_SLOTS + n.
template <typename Captured>
float score_mod_tangent(const Captured& captured, float score, int batch, int head, int q_pos, int kv_pos);
constexpr int CAPTURED_SLOTS = 16;

// A pointer is null unless the call has that array.
struct TangentParams {
  const Element* out;
  const float *lse, *lse_lo;  // [batch, heads, q_len]
  BroadcastTensor d_bias;
  BatchedArray d_captured[16];
  const float *d_scales, *d_sinks;  // [batch] and [batch, heads]
  float* d_lse;
};

// One element of P and of W, before dropout.
struct TangentPair {
  float prob, weighted;
};

// The tangent pass's view of one head of one sequence. Rows past the end of the arrays are safe to ask about.
class Tangents {
 public:
  const Scores scores;

  DEVICE Tangents(const TangentParams& p, const Scores& scores, int batch, int head)
      : scores(scores),
        p_(p),
        batch_(batch),
        head_(head),
        scale_(HeadTerms::scale_of(scores.p, batch)),
        d_scale_(HAS_D_SCALE ? load_constant(p.d_scales + batch) : 0.f) {}

  DEVICE HeadMatrix<Bias> d_bias() const { return head_matrix_of<Bias>(p_.d_bias, batch_, head_); }
  DEVICE const Element* out_row(int query) const {
    const int q_len = scores.p.mask.q_len;
    return p_.out + ((i64(batch_) * q_len + min(query, q_len - 1)) * scores.p.heads + head_) * VALUE_DIM;
  }
  DEVICE RowStats stats(int query) const { return RowStats::of(lse(query), lse_lo(query), 0.f, HAS_UNBOUNDED_SCORES); }

  // `qk` is minus infinity if a mask hides the pair, and `d_qk` is dQ K^T + Q dK^T.
  DEVICE TangentPair pair(float qk, float d_qk, float bias, float d_bias, int query, int key,
                          const RowStats& row) const {
    float slope;
    const float x = scores.transform<true>(qk, bias, query, key, slope);
    const bool is_hidden = (TRANSFORMS_QK && qk == minus_infinity()) || (HAS_BIAS && bias == minus_infinity());
    const float prob = is_hidden ? 0.f : fast_exp2(scores.exponent(x, row));
    float d_score = (HAS_D_SCALE ? fmaf(qk, d_scale_, d_qk * scale_) : d_qk * scale_) * slope;
    if constexpr (HAS_D_CAPTURED) {
      d_score += score_mod_tangent(*this, scores.capped(qk, slope), scores.batch_index(), scores.head_index(),
                                   scores.q_pos(query), scores.kv_pos(key));
    }
    if (HAS_D_BIAS) d_score += d_bias;
    // A hidden pair's dS may be NaN: from a modifier, from the bias's tangent, or from a key that it must not see.
    return {prob, (TRANSFORMS_QK || HAS_PREPASS) && prob == 0.f ? 0.f : prob * d_score};
  }

  // What the sink adds to a row's d_lse. An infinite sink is its row's lse, and has a probability of 1.
  DEVICE float sink_share(int query) const {
    if constexpr (!HAS_D_SINKS) return 0.f;
    const float sink = load_constant(scores.p.sinks + flat_head()), row_lse = lse(query);
    const float prob = fast_exp2(((sink == row_lse ? 0.f : sink - row_lse) - lse_lo(query)) * LOG2_E);
    return row_lse == minus_infinity() ? 0.f : prob * load_constant(p_.d_sinks + flat_head());
  }

  // The factor that the GEMMs leave out of the probabilities that dropout keeps.
  DEVICE float gain() const { return HAS_DROPOUT ? scores.p.dropout_gain : 1.f; }

  DEVICE void store_d_lse(int query, float x) const {
    if (query < scores.p.mask.q_len) p_.d_lse[stats_index(query)] = x;
  }

  // Reads an element of a captured array or of its tangent, for the generated code.
  template <typename T, typename Index>
  DEVICE T read(int slot, Index index) const {
    if (slot < CAPTURED_SLOTS) return scores.read<T>(slot, index);
    return load_constant(batch_slice_of<T>(p_.d_captured[slot - CAPTURED_SLOTS], batch_) + index);
  }

 private:
  DEVICE i64 flat_head() const { return i64(batch_) * scores.p.heads + head_; }
  DEVICE i64 stats_index(int query) const {
    return flat_head() * scores.p.mask.q_len + min(query, scores.p.mask.q_len - 1);
  }
  DEVICE float lse(int query) const {
    const float saved = load_constant(p_.lse + stats_index(query));
    return query < scores.mask.q_len() ? saved : minus_infinity();
  }
  DEVICE float lse_lo(int query) const {
    return HAS_UNBOUNDED_SCORES ? load_constant(p_.lse_lo + stats_index(query)) : 0.f;
  }

  const TangentParams& p_;
  int batch_, head_;
  float scale_, d_scale_;
};

// The elements of the saved output that match a fragment of N accumulators. Columns past the last repeat earlier ones.
template <int N>
class OutFragment {
  using Pair = Vector<u32, sizeof(Element) / 2>;

 public:
  DEVICE OutFragment(const Tangents& tangents, FragmentOrigin<false> origin) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const Element* from = tangents.out_row(origin.query(i)) + min(origin.column(i), VALUE_DIM - 2);
      pairs_[i / 2] = load_constant(reinterpret_cast<const Pair*>(from));
    }
  }

  DEVICE float at(int i) const {
    if constexpr (is_same<Element, float>) {
      return float_of(pairs_[i / 2].at[i % 2]);
    } else {
      return unpack<Element>(pairs_[i / 2].at[0], i % 2);
    }
  }

 private:
  Pair pairs_[N / 2];
};

// Adds two numbers after rounding each as a GEMM's operand is rounded.
DEVICE float sum_of_rounded(float a, float b) {
  if constexpr (is_same<Element, float>) {
    return TRUE_FLOAT32 ? a + b : float_of(round_tf32(a) & ~0x1fffu) + float_of(round_tf32(b) & ~0x1fffu);
  } else {
    const u32 pair = pack<Element>(a, b);
    return unpack<Element>(pair, 0) + unpack<Element>(pair, 1);
  }
}

// The state of a thread's two rows among a warp's 16, while fragments of N scores stream past. For each block of keys a
// kernel calls `load_bias` and `evaluate`. Then it calls `finish_rows`, and `finish` on each part of its accumulator.
template <int N>
class TangentRows {
 public:
  // The two rows' sums of W, and then of W rounded. Until `finish_rows` they cover only this thread's columns.
  float sums[4];

  DEVICE void start(const Tangents& tangents, int warp_row) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      stats_[r] = tangents.stats(FragmentOrigin<false>{warp_row, 0}.query(2 * r));
      sums[r] = sums[2 + r] = 0.f;
    }
  }

  // Call this ahead of a GEMM or of its wait, which hides the latency.
  DEVICE void load_bias(const Tangents& tangents, FragmentOrigin<false> origin) {
    tangents.scores.load_bias(bias_, origin);
    if constexpr (HAS_D_BIAS) d_bias_.load(tangents.d_bias(), origin);
  }

  // Turns Q K^T in `s` into P, and dQ K^T + Q dK^T in `d_s` into W. Both have zeros where dropout does not keep them.
  DEVICE void evaluate(const Tangents& tangents, float (&s)[N], float (&d_s)[N], FragmentOrigin<false> origin,
                       BlockKind kind) {
    if constexpr (HAS_BIAS) bias_.arrange();
    if constexpr (HAS_D_BIAS) d_bias_.arrange();
    tangents.scores.template hide<HAS_LENGTHS || HAS_UNBOUNDED_SCORES>(s, origin, kind);
#pragma unroll
    for (int first = 0; first < N; first += 2) {
      const int r = first / 2 % 2;
      TangentPair two[2];
#pragma unroll
      for (int i = first; i < first + 2; ++i) {
        const int query = origin.query(i), key = origin.key(i);
        two[i % 2] = tangents.pair(s[i], d_s[i], HAS_BIAS ? bias_.at(i) : 0.f, HAS_D_BIAS ? d_bias_.at(i) : 0.f, query,
                                   key, stats_[r]);
        const bool is_kept = tangents.scores.dropout_keeps(query, key);
        s[i] = is_kept ? two[i % 2].prob : 0.f;
        d_s[i] = is_kept ? two[i % 2].weighted : 0.f;
      }
      sums[r] += two[0].weighted + two[1].weighted;
      sums[2 + r] += sum_of_rounded(two[0].weighted, two[1].weighted);
    }
  }

  // Completes the sums. If `writes_d_lse`, it also stores d_lse.
  DEVICE void finish_rows(const Tangents& tangents, int warp_row, bool writes_d_lse = true) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int query = FragmentOrigin<false>{warp_row, 0}.query(2 * r);
      const float from_sink = tangents.sink_share(query);
      sums[r] = quad_sum(sums[r]) + from_sink;
      sums[2 + r] = quad_sum(sums[2 + r]) + from_sink;
      if (writes_d_lse && lane_index() % 4 == 0) tangents.store_d_lse(query, sums[r]);
      sync_warp();
    }
  }

  // Turns a fragment of W V + P dV into d_out.
  template <int M>
  DEVICE void finish(const Tangents& tangents, float (&x)[M], const OutFragment<M>& out) const {
#pragma unroll
    for (int i = 0; i < M; ++i) x[i] = fmaf(-sums[2 + i / 2 % 2], out.at(i), x[i] * tangents.gain());
  }

 private:
  RowStats stats_[2];
  BiasFragment<N, false> bias_;
  BiasFragment<N, false, BIAS_IS_PER_KEY, false> d_bias_;  // The tangent is never packed.
};
