// Shows whether this GPU lays out a simdgroup_matrix as arch/tile.h assumes. It is one SIMD group, with no barriers.
//
// It multiplies two 8x8 matrices four times: with `b` plain and then transposed, first through simdgroup_load and
// simdgroup_store, which Apple specifies, and then through each lane's elements, as the kernels do.
//
// Constants: those of arch/tile.h.
#include "arch/mma_simdgroup.h"

struct Params {
  const device float* a;  // [8, 8]
  const device float* b;  // [8, 8]
  device float* results;  // [4, 8, 8]
};

DEVICE void run(const thread Params& p, ThreadContext context) {
  const FragmentOrigin origin = origin_of(context);
  const int at = 8 * origin.row + origin.column, mirrored = 8 * origin.column + origin.row;
  for (int transposed = 0; transposed < 2; ++transposed) {
    metal::simdgroup_float8x8 a, b, result;
    metal::simdgroup_load(a, p.a, 8, ulong2(0), false);
    if (transposed == 0) {
      metal::simdgroup_load(b, p.b, 8, ulong2(0), false);
    } else {
      metal::simdgroup_load(b, p.b, 8, ulong2(0), true);
    }
    metal::simdgroup_multiply(result, a, b);
    metal::simdgroup_store(result, p.results + 64 * transposed, 8, ulong2(0), false);

    const float2 own_b = transposed == 0 ? float2{p.b[at], p.b[at + 1]} : float2{p.b[mirrored], p.b[mirrored + 8]};
    const float2 own = mma(float2{p.a[at], p.a[at + 1]}, own_b, float2(0.0f));
    p.results[64 * (2 + transposed) + at] = own[0];
    p.results[64 * (2 + transposed) + at + 1] = own[1];
  }
}
