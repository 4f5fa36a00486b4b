// The tangent pass with mma.sync; attention/tangent.cuh gives the formulas.
//
// Work is divided as in forward.cu, and each array's tangent lies behind it in shared memory. A step has two barriers.
// The values are copied while the keys are in use, for S and dS, and the next keys while the values are, for W V and
// P dV.
//
// Constants: BLOCK_Q, BLOCK_KV, HEAD_DIM, and those of attention/tangent.cuh.
#include "attention/sm80/tangent_tile.cuh"

struct Params {
  const Element *query, *key, *value, *d_query, *d_key, *d_value;
  Element* d_out;
  TangentParams tangents;
  WorkParams work;
};

// The same 16 rows and two chunks of a tile and of its tangent, as ldmatrix gives them.
struct DualFragment {
  u32 primal[4], tangent[4];
};

// A tile and, if HAS_TANGENT, its tangent.
template <int ROWS, int DIM, bool HAS_TANGENT>
struct DualTile {
  using Part = LoadedTile<ROWS, DIM>;
  static constexpr int BYTES = (1 + HAS_TANGENT) * Part::BYTES;

  u32 address;

  DEVICE Part primal() const { return {address}; }
  DEVICE Part tangent() const { return {address + Part::BYTES}; }
  DEVICE DualTile unhoisted(int step) const { return {primal().unhoisted(step).address}; }

  // Reads the fragment that lies `rows` and `chunks` away from a lane's address in the primal tile.
  static DEVICE DualFragment fragment(u32 lane_address, int rows, int chunks) {
    DualFragment x = {};
    load_matrices(x.primal, Part::moved(lane_address, rows, chunks));
    if constexpr (HAS_TANGENT) load_matrices(x.tangent, Part::moved(lane_address, rows, chunks) + Part::BYTES);
    return x;
  }

  // Starts to copy the rows that `rows_of` picks from each array.
  template <typename RowsOf>
  DEVICE void load(const Element* array, const Element* tangent_array, RowsOf rows_of) const {
    primal().load(rows_of(array));
    if constexpr (HAS_TANGENT) tangent().load(rows_of(tangent_array));
  }
  DEVICE void finish_load() const {
    primal().finish_load();
    if constexpr (HAS_TANGENT) tangent().finish_load();
  }
};

constexpr int WARP_ROWS = BLOCK_Q / (THREADS / 32);
using Queries = DualTile<BLOCK_Q, HEAD_DIM, HAS_D_QUERY>;
using Keys = DualTile<BLOCK_KV, HEAD_DIM, HAS_D_KEY>;
using Values = DualTile<BLOCK_KV, VALUE_DIM, HAS_D_VALUE>;
using ScoreAccumulator = Accumulator<WARP_ROWS, BLOCK_KV>;
static_assert(Queries::BYTES + Keys::BYTES + Values::BYTES == SHARED_BYTES,
              "the planner counts shared memory differently");

// Adds Q K^T to `s` and dQ K^T + Q dK^T to `d_s`. The three GEMMs advance together, so each fragment is read only once.
DEVICE void multiply_scores(ScoreAccumulator& s, ScoreAccumulator& d_s, Queries queries, int warp_row, Keys keys) {
  constexpr int ROW_TILES = ScoreAccumulator::ROW_TILES, CHUNKS = Keys::Part::CHUNKS;
  [[maybe_unused]] constexpr int UNROLLED = TRUE_FLOAT32 ? 1 : CHUNKS / 2;  // As in `mma_transposed`.
  const u32 lane = lane_index();
  const u32 q_lane = queries.primal().at(warp_row + lane % 16, lane / 16);
  const u32 k_lane = keys.primal().at(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll UNROLLED
  for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
    DualFragment q[ROW_TILES];
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) q[m] = Queries::fragment(q_lane, 16 * m, chunk);
#pragma unroll
    for (int row = 0; row < BLOCK_KV; row += 16) {
      const DualFragment k = Keys::fragment(k_lane, row, chunk);
      const auto add = [&](float* sums, const u32(&a)[4], const u32(&b)[4]) {
        mma_step(sums + row / 2, a, b[0], b[1]);
        mma_step(sums + row / 2 + 4, a, b[2], b[3]);
      };
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) {
        if constexpr (HAS_D_QUERY) add(d_s.at[m], q[m].tangent, k.primal);
        add(s.at[m], q[m].primal, k.primal);
        if constexpr (HAS_D_KEY) add(d_s.at[m], q[m].primal, k.tangent);
      }
    }
  }
}

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_attention_sm80_tangent(PARAMS(Params) p) {
  const QueryBlock own = QueryBlock::own(p.work);
  const int warp_row = warp_uniform(thread_index() / 32) * WARP_ROWS;
  const Queries queries{shared_base()};
  const Keys keys{queries.address + Queries::BYTES};
  const Values values{keys.address + Keys::BYTES};
  const BlockList block_list = own.block_list();
  const Span indices = block_list.indices;
  const auto load_keys = [&](int block) {
    keys.load(p.key, p.d_key, [&](auto array) { return own.streamed<HEAD_DIM>(array).from(block * BLOCK_KV); });
  };

  queries.load(p.query, p.d_query, [&](auto array) { return own.resident<HEAD_DIM>(array); });
  TangentTile<WARP_ROWS, BLOCK_KV> tile(WarpQueries(p.tangents, own, warp_row));
  BlockEntry next = block_list.at(p.work.block_lists, indices.begin);
  load_keys(next.block);
  await_tiles(queries, keys);

  Accumulator<WARP_ROWS, Values::Part::COLUMNS> d_out{};
  for (int index = indices.begin; index < indices.end; ++index) {
    const BlockEntry entry = HAS_PREPASS ? next.uniform() : next;
    const int first_key = entry.block * BLOCK_KV;
    const bool is_last = index + 1 == indices.end;
    next = block_list.at(p.work.block_lists, is_last ? index : index + 1);
    values.load(p.value, p.d_value, [&](auto array) { return own.streamed<VALUE_DIM>(array).from(first_key); });
    tile.load_bias(first_key);

    ScoreAccumulator s{}, d_s{};
    multiply_scores(s, d_s, queries.unhoisted(index), warp_row, keys.unhoisted(index));
    // With the barrier ahead of this, ptxas would hold all the GEMMs' fragments in registers to reach it sooner.
    tile.evaluate(s, d_s, first_key, entry.kind);

    await_tiles(values);
    if (!is_last) load_keys(next.block);
    const Values v = values.unhoisted(index);
    mma(d_out, OperandA<WARP_ROWS, BLOCK_KV>::of(d_s), v.primal());
    if constexpr (HAS_D_VALUE) mma(d_out, OperandA<WARP_ROWS, BLOCK_KV>::of(s), v.tangent());
    if (!is_last) await_tiles(keys);
  }

  const QueryBlock done = QueryBlock::own(p.work);
  const int done_row = floor_div(opaque(thread_index()), 32) * WARP_ROWS;
  const WarpQueries done_queries(p.tangents, done, done_row);
  tile.finish_rows(done_queries);
  tile.finish(done_queries, d_out);
  check_each_for_repair(p.work.scores.repair_flag, d_out);
  d_out.store(done.rows<VALUE_DIM>(p.d_out).from(done_row));
}
