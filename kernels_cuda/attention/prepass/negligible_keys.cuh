// Keys whose bias is so low, as finfo.min is, that their probability is exactly zero beside any ordinary key's.
//
// Such a bias does not hide a key. A query that sees no ordinary key still averages over these, and NaN in one of them
// still shows. So the pre-pass skips a block of them only if each of its queries sees an ordinary key, and in the
// forward pass only if check_negligible_keys.cu has found the block finite. In the backward pass a NaN shows through
// `out`.
#pragma once

#include "common/math.cuh"

// The gap between the two is more than any score below 10^37 can make up.
DEVICE bool is_negligible(float bias) { return bias <= -0x1p126f; }
DEVICE bool is_ordinary(float bias) { return bias >= -0x1p100f; }

// The keys that one CTA of check_negligible_keys.cu checks.
constexpr int CHECKED_KEYS = 16;
