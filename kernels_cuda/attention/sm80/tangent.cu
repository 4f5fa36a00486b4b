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

// A tile and, if HAS_TANGENT, its tangent.
template <int ROWS, int DIM, bool HAS_TANGENT>
struct DualTile {
  using Part = LoadedTile<ROWS, DIM>;
  static constexpr int BYTES = (1 + HAS_TANGENT) * Part::BYTES;

  u32 address;

  DEVICE Part primal() const { return {address}; }
  DEVICE Part tangent() const { return {address + Part::BYTES}; }
  DEVICE DualTile unhoisted(int step) const { return {primal().unhoisted(step).address}; }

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
static_assert(Queries::BYTES + Keys::BYTES + Values::BYTES == SHARED_BYTES,
              "the planner counts shared memory differently");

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
  TangentTile<WARP_ROWS, BLOCK_KV> tile(p.tangents, own, warp_row);
  BlockEntry next = block_list.at(p.work.block_lists, indices.begin);
  load_keys(next.block);
  await_tiles(queries, keys);

  Accumulator<WARP_ROWS, Values::Part::COLUMNS> d_out{};
  for (int index = indices.begin; index < indices.end; ++index) {
    const BlockEntry entry = HAS_BLOCK_MASK ? next.uniform() : next;
    const int first_key = entry.block * BLOCK_KV;
    const bool is_last = index + 1 == indices.end;
    next = block_list.at(p.work.block_lists, is_last ? index : index + 1);
    values.load(p.value, p.d_value, [&](auto array) { return own.streamed<VALUE_DIM>(array).from(first_key); });
    tile.load_bias(first_key);

    const Queries q = queries.unhoisted(index);
    const Keys k = keys.unhoisted(index);
    Accumulator<WARP_ROWS, BLOCK_KV> s{}, d_s{};
    mma_transposed(s, q.primal(), warp_row, k.primal());
    if constexpr (HAS_D_QUERY) mma_transposed(d_s, q.tangent(), warp_row, k.primal());
    if constexpr (HAS_D_KEY) mma_transposed(d_s, q.primal(), warp_row, k.tangent());

    await_tiles(values);
    if (!is_last) load_keys(next.block);
    tile.evaluate(s, d_s, first_key, entry.kind);
    const Values v = values.unhoisted(index);
    mma(d_out, OperandA<WARP_ROWS, BLOCK_KV>::of(d_s), v.primal());
    if constexpr (HAS_D_VALUE) mma(d_out, OperandA<WARP_ROWS, BLOCK_KV>::of(s), v.tangent());
    if (!is_last) await_tiles(keys);
  }

  tile.finish_rows();
  tile.finish(d_out);
  check_each_for_repair(p.work.scores.repair_flag, d_out);
  d_out.store(QueryBlock::own(p.work).rows<VALUE_DIM>(p.d_out).from(warp_row));
}
