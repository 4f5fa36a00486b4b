// FlashAttention's forward pass with mma.sync.
//
// A CTA takes BLOCK_Q queries of one head and iterates over the keys that they see, BLOCK_KV at a time. Each warp has
// WARP_ROWS of the queries, and keeps their scores and output in registers. All warps copy, and the only barriers in
// the main loop are the KvLoader's.
#include "attention/sm80/kv_loader.cuh"
#include "attention/sm80/softmax.cuh"

struct Params {
  const Element *query, *key, *value;
  Element* out;
  LseParams lse;
  WorkParams work;
};

using QueryTile = LoadedTile<BLOCK_Q, HEAD_DIM>;
using Loader = KvLoader<HEAD_DIM, VALUE_DIM>;
static_assert(QueryTile::BYTES + Loader::BYTES == SHARED_BYTES, "the planner counts shared memory differently");

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_attention_sm80_forward(PARAMS(Params) p) {
  const QueryBlock own = QueryBlock::own(p.work);
  const Scores scores = own.scores(own.head);
  const int warp_row = warp_uniform(thread_index() / 32) * WARP_ROWS;

  const QueryTile q{shared_base()};
  q.load(own.resident<HEAD_DIM>(p.query));
  Loader loader(q.end(), own, p.key, p.value);
  await_tiles(q);

  Accumulator<WARP_ROWS, Tile<BLOCK_KV, VALUE_DIM>::COLUMNS> out{};
  OnlineSoftmax<WARP_ROWS, NoCrossWarpReduce> softmax;
  for (int index = loader.indices().begin; index < loader.indices().end; ++index) {
    const BlockEntry entry = loader.entry(index);
    ScoreTile<WARP_ROWS, BLOCK_KV, false> score_tile(scores, own.first_row + warp_row, entry.block * BLOCK_KV,
                                                     entry.kind);
    score_tile.load_bias();
    Accumulator<WARP_ROWS, BLOCK_KV> s{};
    mma_transposed(s, q.unhoisted(index), warp_row, loader.await_first(index));
    const auto v = loader.await_second(index);
    softmax.step(score_tile, s, out);
    mma(out, OperandA<WARP_ROWS, BLOCK_KV>::of(s), v);
  }

  const QueryBlock done = QueryBlock::own(p.work);
  softmax.finish(out, p.lse, done, first_warp_row());
  check_each_for_repair(p.work.scores.repair_flag, out);
  out.store(done.rows<VALUE_DIM>(p.out).from(first_warp_row()));
}
