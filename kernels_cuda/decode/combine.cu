// Joins the partial results of the items that were cut into several pieces.
//
// An item gets the blocks of all the workers that continue it, so the work is even however the items were cut. A team
// of lanes takes four columns of one row. Each lane joins its share of the pieces in order, then the team joins those
// in a fixed tree, so the result depends only on the pieces.
#include "decode/results.cuh"

struct Params {
  Results results;
  int blocks_per_worker;
};

using Four = Vector<float, 4>;
constexpr int WARPS = THREADS / 32;
constexpr int FOURS = PARTIAL_COLUMNS / 4;
constexpr int BATCH = 8;  // Pieces that a lane loads at once.

struct Partial {
  Totals totals = {minus_infinity(), 0};
  Four out = {};

  DEVICE void join(const Partial& other) {
    const float reference = fmaxf(totals.reference, other.totals.reference);
    const float own = relative_weight(totals.reference, reference);
    const float others = relative_weight(other.totals.reference, reference);
    totals = {reference, totals.sum * own + other.totals.sum * others};
#pragma unroll
    for (int i = 0; i < 4; ++i) out.at[i] = out.at[i] * own + other.out.at[i] * others;
  }

  DEVICE Partial of_lane(int mask) const {
    Partial other;
    other.totals = {shuffle_xor(totals.reference, mask), shuffle_xor(totals.sum, mask)};
#pragma unroll
    for (int i = 0; i < 4; ++i) other.out.at[i] = shuffle_xor(out.at[i], mask);
    return other;
  }
};

// Joins four columns of a row in every `members`-th of `count` slots, from the `member`-th on.
DEVICE Partial join_share(const Results& r, int first_slot, int count, int member, int members, int row, int column) {
  Partial joined;
  for (int first = member; first < count; first += BATCH * members) {
    Partial parts[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (const int piece = first + i * members; piece < count) {
        const i64 at = i64(first_slot + piece) * r.rows + row;
        parts[i].totals = load_constant(r.totals + at);
        parts[i].out = load_constant(reinterpret_cast<const Four*>(r.partial_out + at * PARTIAL_COLUMNS + column));
      }
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) joined.join(parts[i]);
  }
  return joined;
}

KERNEL(THREADS, 1) decode_combine(PARAMS(Params) p) {
  const Results& r = p.results;
  const int worker = floor_div(block_index(), p.blocks_per_worker);
  const Duty duty = r.duties[worker];
  if (duty.number == 0) return;

  // Teams interleave in a warp, so that neighbouring lanes read neighbouring columns.
  int members = 1;
  while (members < 32 && members * BATCH < duty.count) members *= 2;
  const int teams_per_warp = floor_div(32, members), member = floor_div(lane_index(), teams_per_warp);
  const int block = block_index() - (worker - (duty.number - 1)) * p.blocks_per_worker;
  const i64 teams = i64(r.rows) * FOURS, stride = i64(duty.count - 1) * p.blocks_per_worker * WARPS * teams_per_warp;

  for (i64 first = (i64(block) * WARPS + thread_index() / 32) * teams_per_warp; first < teams; first += stride) {
    const u64 team = first + (lane_index() & (teams_per_warp - 1));
    const int row = team / FOURS, column = team % FOURS * 4;
    Partial joined = join_share(r, duty.first_slot, row < r.rows ? duty.count : 0, member, members, row, column);
    for (int mask = teams_per_warp; mask < 32; mask *= 2) joined.join(joined.of_lane(mask));
    if (member != 0 || row >= r.rows) continue;

    const Ending ending = ending_of(r, duty.item, row, joined.totals);
    const i64 at = i64(duty.item) * r.rows + row;
#pragma unroll
    for (float& x : joined.out.at) x *= ending.factor;
    store_columns<VALUE_DIM>(r.out + at * VALUE_DIM, column, joined.out.at);
    if (column == 0) r.lse[at] = ending.lse;
  }
}
