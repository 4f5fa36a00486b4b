// Shows whether this GPU lays a simdgroup_matrix out as arch/tile.h assumes. One SIMD group; no barriers.
//
// It multiplies two 8x8 matrices four times: with `b` plain and then transposed, first through simdgroup_load and
// simdgroup_store, which Apple specifies, and then through each lane's elements, as the kernels do.
#include "arch/mma_simdgroup.h"

struct Params {
  const device float* a;
  const device float* b;
  device float* products;  // [4, 8, 8]
};

DEVICE void run(const thread Params& p, Place place) {
  const Seat seat = seat_of(place);
  const int at = 8 * seat.row + seat.column, mirrored = 8 * seat.column + seat.row;
  for (int transposed = 0; transposed < 2; ++transposed) {
    metal::simdgroup_float8x8 a, b, product;
    metal::simdgroup_load(a, p.a, 8, ulong2(0), false);
    if (transposed == 0) {
      metal::simdgroup_load(b, p.b, 8, ulong2(0), false);
    } else {
      metal::simdgroup_load(b, p.b, 8, ulong2(0), true);
    }
    metal::simdgroup_multiply(product, a, b);
    metal::simdgroup_store(product, p.products + 64 * transposed, 8, ulong2(0), false);

    const float2 own_b = transposed == 0 ? float2{p.b[at], p.b[at + 1]} : float2{p.b[mirrored], p.b[mirrored + 8]};
    const float2 own = multiply_add(float2{p.a[at], p.a[at + 1]}, own_b, float2(0.0f));
    p.products[64 * (2 + transposed) + at] = own[0];
    p.products[64 * (2 + transposed) + at + 1] = own[1];
  }
}
