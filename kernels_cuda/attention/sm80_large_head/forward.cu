// Attention's forward pass for wide heads. panels.cuh says how the work is divided.
//
// The members of a team share their rows, so they pool their maxima in each step and their sums at the end, at a
// barrier of their own: named barrier 1 + team.
#include "attention/sm80/softmax.cuh"
#include "attention/sm80_large_head/panels.cuh"

struct Params {
  Operands operands;
  Element* out;
  LseParams lse;
  WorkParams work;
};

using Stream = Panels<QueryBlock, false>;

// Between two uses there is always a barrier for a panel, which keeps one's reads from the other's writes.
struct TeamPool {
  using Floats = Vector<float, Products::LANE_ROWS>;
  static constexpr int WARP_BYTES = 32 * sizeof(Floats), BYTES = TEAMS * MEMBERS * WARP_BYTES;

  Warp warp;

  template <typename Combine>
  DEVICE void operator()(float (&x)[Products::LANE_ROWS], Combine combine) const {
    const u32 first = shared_base() + Stream::BYTES + warp.team * MEMBERS * WARP_BYTES + lane_index() * sizeof(Floats);
    store_shared(first + warp.member * WARP_BYTES, Floats{{x[0], x[1], x[2], x[3]}});
    sync_named(1 + warp.team, 32 * MEMBERS);
#pragma unroll
    for (int member = 0; member < MEMBERS; ++member) {
      const Floats theirs = load_shared<Floats>(first + member * WARP_BYTES);
#pragma unroll
      for (int r = 0; r < Products::LANE_ROWS; ++r) x[r] = member == 0 ? theirs.at[r] : combine(x[r], theirs.at[r]);
    }
  }
};
static_assert(Stream::BYTES + TeamPool::BYTES == SHARED_BYTES, "the planner counts shared memory differently");

KERNEL(THREADS, 1) jaxattn_attention_sm80_large_head_forward(PARAMS(Params) p) {
  const QueryBlock own = QueryBlock::own(p.work);
  const Warp warp = Warp::own();
  Walk walk = own.walk();
  Stream panels(p.operands, own, walk, warp);

  Result out{warp.member};
  Softmax<TEAM_ROWS, TeamPool> softmax({warp});
  for (; !walk.done(); walk.advance()) {
    Patch patch = patch_at(own, walk, warp);
    patch.load_bias();
    Products products = panels.multiply<false>();
    softmax.step(patch, products, out);
    panels.mix(out, products);
  }

  const QueryBlock done = QueryBlock::own(p.work);
  softmax.finish(out, p.lse, done, warp.row(), warp.member == 0);
  check_each_for_repair(p.work.scores.repair_flag, out);
  out.store(done.rows<VALUE_DIM>(p.out).from(warp.row()));
}
