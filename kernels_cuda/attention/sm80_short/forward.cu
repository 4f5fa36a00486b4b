// The forward pass for many short sequences; run.cuh says how the work is divided.
//
// Q, K and V of two sequences are in shared memory: one is computed while the next is copied. All warps copy, and there
// is one barrier for each sequence.
#include "attention/sm80/softmax.cuh"
#include "attention/sm80_short/run.cuh"

struct Params {
  const Element *query, *key, *value;
  Element* out;
  LseParams lse;
  WorkParams work;
  RunParams run;
};

struct Stage {
  static constexpr int BYTES = QueryTile::BYTES + KeyTile::BYTES + ValueTile::BYTES;

  QueryTile q;
  KeyTile k;
  ValueTile v;

  DEVICE explicit Stage(u32 step) : q{shared_base() + step % 2 * BYTES}, k{q.end()}, v{k.end()} {}

  DEVICE void load(const Params& p, const QueryBlock& own) const {
    q.load(own.resident<HEAD_DIM>(p.query));
    k.load(own.streamed<HEAD_DIM>(p.key));
    v.load(own.streamed<VALUE_DIM>(p.value));
  }
};

static_assert(THREADS == 2 * BLOCK_Q, "a warp takes 16 queries");
static_assert(2 * Stage::BYTES == SHARED_BYTES, "the planner counts shared memory differently");

KERNEL(THREADS, BLOCKS_PER_SM) jaxattn_attention_sm80_short_forward(PARAMS(Params) p) {
  const int warp_row = warp_uniform(thread_index() / 32) * 16;
  Run run(p.work, p.run);
  Stage(0).load(p, run.sequence());

  for (u32 done = 0; !run.done(); ++done) {
    const QueryBlock own = run.sequence();
    const Scores scores = own.scores(own.head);
    const Stage stage(done);
    await_tiles(stage.q, stage.k, stage.v);
    run.advance();
    if (!run.done()) Stage(done + 1).load(p, run.sequence());

    Accumulator<16, ValueTile::COLUMNS> out{};
    OnlineSoftmax<16, NoCrossWarpReduce> softmax;
#pragma unroll 1
    for (int step = 0; step < KEY_STEPS; ++step) {
      StepScoreTile score_tile = score_tile_of(scores, warp_row, step);
      StepScores s{};
      mma_transposed(s, stage.q, warp_row, stage.k.rows<KEY_STEP>(step * KEY_STEP));
      softmax.step(score_tile, s, out);
      mma(out, OperandA<16, KEY_STEP>::of(s), stage.v.rows<KEY_STEP>(step * KEY_STEP));
    }
    softmax.finish(out, p.lse, own, warp_row);
    check_each_for_repair(p.work.scores.repair_flag, out);
    out.store(own.rows<VALUE_DIM>(p.out).from(warp_row));
  }
}
