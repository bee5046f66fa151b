// A step's rows. `Batch` in interface.py says what the arrays mean.
#pragma once

#include "vector.h"

struct rows {
  const int32_t *tables;  // [slots][table stride]
  int64_t table_stride;
  const int32_t *slots, *lengths, *starts;
  int64_t count;
};

INLINE const int32_t *table_of(const struct rows *rows, int64_t row) {
  return rows->tables + rows->slots[row] * rows->table_stride;
}

INLINE int64_t tokens_in(const struct rows *rows, int64_t row) { return rows->starts[row + 1] - rows->starts[row]; }

INLINE int64_t position_of(const struct rows *rows, int64_t row) { return rows->lengths[row] - tokens_in(rows, row); }
