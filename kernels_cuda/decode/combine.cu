// Joins the partial results of the items that were cut into several pieces.
//
// An item gets the blocks of all the workers that continue it, so the work is even however the items were cut. A team
// of threads takes four columns of one row. Each member joins its share of the pieces, and the first then joins those
// shares through shared memory. The order depends only on the number of pieces.
#include "decode/results.cuh"

struct Params {
  Results results;
  int blocks_per_worker;
};

using Four = Vector<float, 4>;
constexpr int FOURS = PARTIAL_COLUMNS / 4;
constexpr int MOST_MEMBERS = 32;  // The teams that lie side by side in a block still read 64 bytes in a row.
constexpr int LOADS = 5;          // That a member makes at once. One round then covers a piece from each SM.
static_assert(SHARED_BYTES == THREADS * (sizeof(Four) + sizeof(Totals)),
              "the planner counts shared memory differently");

struct Partial {
  Totals totals = {minus_infinity(), 0};
  Four out = {};
};

// Joins fetch(i) for every `stride`-th i from `first` up to `end`, fetching BATCH at a time.
template <int BATCH, typename Fetch>
DEVICE Partial join(int first, int end, int stride, Fetch fetch) {
  Partial joined;
#pragma unroll 1
  for (; first < end; first += BATCH * stride) {
    Partial parts[BATCH + 1] = {joined};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (first + i * stride < end) parts[i + 1] = fetch(first + i * stride);
    }
    joined = {};
#pragma unroll
    for (const Partial& part : parts) joined.totals.reference = fmaxf(joined.totals.reference, part.totals.reference);
#pragma unroll
    for (const Partial& part : parts) {
      const float weight = relative_weight(part.totals.reference, joined.totals.reference);
      joined.totals.sum = fmaf(part.totals.sum, weight, joined.totals.sum);
#pragma unroll
      for (int i = 0; i < 4; ++i) joined.out.at[i] = fmaf(part.out.at[i], weight, joined.out.at[i]);
    }
  }
  return joined;
}

// All threads take part. Only the first member of each team gets the result.
DEVICE Partial join_members(const Partial& own, int teams) {
  const auto out_at = [](int thread) { return shared_base() + thread * sizeof(Four); };
  const auto totals_at = [&](int thread) { return out_at(THREADS) + thread * sizeof(Totals); };
  sync_block();
  store_shared(out_at(thread_index()), own.out);
  store_shared(totals_at(thread_index()), own.totals);
  sync_block();
  return join<8>(thread_index(), thread_index() < teams ? THREADS : 0, teams, [&](int thread) {
    return Partial{load_shared<Totals>(totals_at(thread)), load_shared<Four>(out_at(thread))};
  });
}

KERNEL(THREADS, BLOCKS_PER_SM) decode_combine(PARAMS(Params) p) {
  const Results& r = p.results;
  const int worker = floor_div(block_index(), p.blocks_per_worker);
  const Duty duty = r.duties[worker];
  if (duty.number == 0) return;

  int members = 1, teams = THREADS, member = 0;
  while (members < MOST_MEMBERS && members * LOADS < duty.count) {
    members *= 2, teams /= 2;
    member = 2 * member + bool(thread_index() & teams);
  }
  const int block = block_index() - (worker - (duty.number - 1)) * p.blocks_per_worker;
  const i64 fours = i64(r.rows) * FOURS, stride = i64(duty.count - 1) * p.blocks_per_worker * teams;

  for (i64 first = i64(block) * teams; first < fours; first += stride) {
    const u64 four = first + (thread_index() & (teams - 1));
    const int row = four / FOURS, column = four % FOURS * 4;
    Partial joined = join<LOADS>(member, row < r.rows ? duty.count : 0, members, [&](int piece) {
      const i64 at = i64(duty.first_slot + piece) * r.rows + row;
      const float* out = r.partial_out + at * PARTIAL_COLUMNS + column;
      return Partial{load_constant(r.totals + at), load_constant(reinterpret_cast<const Four*>(out))};
    });
    if (members > 1) joined = join_members(joined, teams);
    if (member != 0 || row >= r.rows) continue;

    const Ending ending = ending_of(r, duty.item, row, joined.totals);
    const i64 at = i64(duty.item) * r.rows + row;
#pragma unroll
    for (float& x : joined.out.at) x *= ending.factor;
    store_columns<VALUE_DIM>(r.out + at * VALUE_DIM, column, joined.out.at);
    if (column == 0) r.lse[at] = ending.lse;
  }
}
