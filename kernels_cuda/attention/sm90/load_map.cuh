// Tensor maps that stop at each sequence's length, so that TMA loads zeros in place of padding.
//
// Constants: HAS_LENGTHS.
#pragma once

#include "constants.cuh"
#include "ptx/sm90.cuh"

// A map that loads zeros in place of padding. With lengths, its row axis is RAGGED_ROWS long and begins that many rows
// before the buffer, and its batch axis counts rows, not sequences. A sequence can then be shifted so that its last row
// is the last of the row axis.
using LoadMap = MapOf<HAS_LENGTHS>;

// The coordinates of a sequence's first row in a LoadMap.
struct SeqStart {
  int row, batch;

  static DEVICE SeqStart of(int batch, int rows, int length) {
    return HAS_LENGTHS ? SeqStart{RAGGED_ROWS - length, batch * rows + length} : SeqStart{0, batch};
  }
};
