// Loads and stores queries and keys whose last ROTARY_DIM columns lie in arrays of their own, as in multi-head latent
// attention (MLA). Those columns start at a panel boundary, so TMA joins the two arrays just by where it puts them.
//
// Constants: HEAD_DIM, which counts the columns of both arrays; ROTARY_DIM, which may be 0; and SHARES_ROTARY_KEY.
#pragma once

#include "arch/sm90/mma.cuh"
#include "attention/sm90/load_map.cuh"

constexpr int FIRST_ROTARY_COLUMN = HEAD_DIM - ROTARY_DIM;
static_assert(ROTARY_DIM == 0 || FIRST_ROTARY_COLUMN % PANEL_COLUMNS == 0, "the rotary columns must start at a panel");

// The tensor maps of both arrays as one, which serves wherever arch/sm90/tile.cuh takes a map.
template <typename Map>
struct JoinedMap {
  const Map &non_rotary, &rotary;
  bool has_one_rotary_head = false;

  DEVICE const Map& map_at(Coordinates c) const { return is_rotary(c) ? rotary : non_rotary; }
  DEVICE Coordinates within(Coordinates c) const {
    if (!is_rotary(c)) return c;
    return {c.column - FIRST_ROTARY_COLUMN, c.row, has_one_rotary_head ? 0 : c.matrix, c.batch};
  }

 private:
  static DEVICE bool is_rotary(Coordinates c) { return ROTARY_DIM > 0 && c.column >= FIRST_ROTARY_COLUMN; }
};

template <typename Map>
DEVICE void tma_load(u32 to, JoinedMap<Map> m, Coordinates c, Barrier full) {
  tma_load(to, m.map_at(c), m.within(c), full);
}
template <typename Map>
DEVICE void tma_prefetch_l2(JoinedMap<Map> m, Coordinates c) {
  tma_prefetch_l2(m.map_at(c), m.within(c));
}
DEVICE void tma_store(JoinedMap<TensorMap> m, Coordinates c, u32 from) { tma_store(m.map_at(c), m.within(c), from); }
template <typename Map>
DEVICE void prefetch_map(JoinedMap<Map> m) {
  prefetch_map(m.non_rotary);
  if (ROTARY_DIM > 0) prefetch_map(m.rotary);
}
