// Joins the partial results of the items that were cut into several pieces.
//
// An item gets the blocks of all the workers that continue it, so the work is even however the items were cut. A team
// of threads takes four columns of one row. Each member joins its share of the pieces, and the first then joins those
// shares through shared memory. The order depends only on the number of pieces.
#include "decode/epilogue.cuh"

struct Params {
  Results results;
  FastDivmod blocks_per_worker;
};

using Four = Vector<float, 4>;
constexpr int FOURS = PARTIAL_COLUMNS / 4;
constexpr int MOST_MEMBERS = 32;  // The teams that lie side by side in a block still read 64 bytes in a row.
constexpr int LOADS = 8;          // That a member makes at once. One round then covers a piece from each SM.
static_assert(SHARED_BYTES == THREADS * (sizeof(Four) + sizeof(Totals)),
              "the planner counts shared memory differently");

struct Partial {
  Totals totals = {minus_infinity(), 0};
  Four out = {};
};

template <int N>
DEVICE Partial merge(const Partial (&parts)[N]) {
  Partial joined;
#pragma unroll
  for (const Partial& part : parts) joined.totals.reference = fmaxf(joined.totals.reference, part.totals.reference);
#pragma unroll
  for (const Partial& part : parts) {
    const float weight = relative_weight(part.totals.reference, joined.totals.reference);
    joined.totals.sum = fmaf(part.totals.sum, weight, joined.totals.sum);
#pragma unroll
    for (int i = 0; i < 4; ++i) joined.out.at[i] = fmaf(part.out.at[i], weight, joined.out.at[i]);
  }
  return joined;
}

// Joins fetch(i) for every `stride`-th i from `first` up to `end`, fetching LOADS at a time.
template <typename Fetch>
DEVICE Partial join(int first, int end, int stride, Fetch fetch) {
  Partial joined;
#pragma unroll 1
  for (; first < end; first += LOADS * stride) {
    Partial parts[LOADS + 1] = {joined};
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const bool exists = first + i * stride < end;  // A branch here would keep the loads from overlapping.
      const Partial part = fetch(exists ? first + i * stride : first);
      if (exists) parts[i + 1] = part;
    }
    joined = merge(parts);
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
  return join(thread_index(), thread_index() < teams ? THREADS : 0, teams, [&](int thread) {
    return Partial{load_shared<Totals>(totals_at(thread)), load_shared<Four>(out_at(thread))};
  });
}

// Four columns of a row of the item that a block is to finish.
struct Place {
  const Results& r;
  const Duty& duty;
  int row, column;

  DEVICE Place(const Results& r, const Duty& duty, u64 four)
      : r(r), duty(duty), row(four / FOURS), column(four % FOURS * 4) {}

  DEVICE bool exists() const { return row < r.rows; }

  DEVICE Partial fetch(int piece) const {
    const i64 at = i64(duty.first_slot + piece) * r.rows + min(row, r.rows - 1);
    const PartialSum* sums = r.partial_out + at * PARTIAL_COLUMNS + column;
    Partial part = {load_constant(r.totals + at)};
    if constexpr (is_same<PartialSum, float>) {
      part.out = load_constant(reinterpret_cast<const Four*>(sums));
    } else {
      const auto pairs = load_constant(reinterpret_cast<const Vector<u32, 2>*>(sums));
      const float scale = load_constant(r.partial_scales + 2 * at + (2 * column >= PARTIAL_COLUMNS));
#pragma unroll
      for (int i = 0; i < 4; ++i) part.out.at[i] = unpack<f16>(pairs.at[i / 2], i % 2) * scale;
    }
    return part;
  }

  DEVICE void finish(Partial joined) const {
    if (!exists()) return;
    const Ending ending = ending_of(r, duty.item, row, joined.totals);
    const i64 at = i64(duty.item) * r.rows + row;
#pragma unroll
    for (float& x : joined.out.at) x *= ending.factor;
    store_columns<VALUE_DIM>(r.out + at * VALUE_DIM, column, joined.out.at);
    if (column == 0) r.lse[at] = ending.lse;
  }
};

// An item in two pieces, as most are in a large batch. A thread takes several places, to keep as many loads in flight.
DEVICE void combine_two(const Results& r, const Duty& duty, int block, int blocks) {
  constexpr int PLACES = LOADS / 2;
  const i64 stride = i64(blocks) * THREADS;
#pragma unroll 1
  for (i64 four = i64(block) * THREADS + thread_index(); four < i64(r.rows) * FOURS; four += PLACES * stride) {
    Partial parts[PLACES][2];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) parts[i / 2][i % 2] = Place(r, duty, four + i / 2 * stride).fetch(i % 2);
#pragma unroll
    for (int i = 0; i < PLACES; ++i) Place(r, duty, four + i * stride).finish(merge(parts[i]));
  }
}

DEVICE void combine_many(const Results& r, const Duty& duty, int block, i64 blocks) {
  int members = 1, teams = THREADS, member = 0;
  while (members < MOST_MEMBERS && members * LOADS < duty.count) {
    members *= 2, teams /= 2;
    member = 2 * member + bool(thread_index() & teams);
  }
#pragma unroll 1
  for (i64 first = i64(block) * teams; first < i64(r.rows) * FOURS; first += blocks * teams) {
    const Place place(r, duty, first + (thread_index() & (teams - 1)));
    Partial joined = join(member, duty.count, members, [&](int piece) { return place.fetch(piece); });
    if (members > 1) joined = join_members(joined, teams);
    if (member == 0) place.finish(joined);
  }
}

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_decode_combine(PARAMS(Params) p) {
  const int worker = floor_div(block_index(), p.blocks_per_worker);
  const Duty duty = p.results.duties[worker];
  if (duty.number == 0) return;
  const int block = block_index() - (worker - (duty.number - 1)) * p.blocks_per_worker.value;
  if (duty.count == 2) return combine_two(p.results, duty, block, p.blocks_per_worker.value);
  combine_many(p.results, duty, block, i64(duty.count - 1) * p.blocks_per_worker.value);
}
