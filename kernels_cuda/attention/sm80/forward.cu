// Attention's forward pass with mma.sync.
//
// A block takes BLOCK_Q queries of one head and walks over the keys that they see, BLOCK_KV at a time. Each warp has
// WARP_ROWS of the queries, and keeps their scores and output in registers. All warps copy; the only barriers are
// those of the KeyStream.
#include "attention/sm80/kv_loader.cuh"
#include "attention/sm80/softmax.cuh"

struct Params {
  const Element *query, *key, *value;
  Element* out;
  LseParams lse;
  WorkParams work;
};

using QueryTile = LoadedTile<BLOCK_Q, HEAD_DIM>;
using Stream = KeyStream<HEAD_DIM, VALUE_DIM>;
static_assert(QueryTile::BYTES + Stream::BYTES == SHARED_BYTES, "the planner counts shared memory differently");

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_attention_sm80_forward(PARAMS(Params) p) {
  const QueryBlock own = QueryBlock::own(p.work);
  const Scores scores = own.scores(own.head);
  const int warp_row = warp_uniform(thread_index() / 32) * WARP_ROWS;

  const QueryTile q{shared_base()};
  q.load(own.held<HEAD_DIM>(p.query));
  Stream stream(q.end(), own, p.key, p.value);
  await_tiles(q);

  Accumulator<WARP_ROWS, Tile<BLOCK_KV, VALUE_DIM>::COLUMNS> out{};
  Softmax<WARP_ROWS, Unshared> softmax;
  for (int stop = stream.indices().begin; stop < stream.indices().end; ++stop) {
    const BlockEntry entry = stream.entry(stop);
    ScorePatch<WARP_ROWS, BLOCK_KV, false> patch(scores, own.first_row + warp_row, entry.block * BLOCK_KV, entry.kind);
    patch.load_bias();
    Accumulator<WARP_ROWS, BLOCK_KV> products{};
    mma_transposed(products, q.during(stop), warp_row, stream.await_first(stop));
    const auto v = stream.await_second(stop);
    softmax.step(patch, products, out);
    mma(out, OperandA<WARP_ROWS, BLOCK_KV>::of(products), v);
  }

  const QueryBlock done = QueryBlock::own(p.work);
  softmax.finish(out, p.lse, done, first_warp_row());
  check_each_for_repair(p.work.scores.repair_flag, out);
  out.store(done.rows<VALUE_DIM>(p.out).from(first_warp_row()));
}
