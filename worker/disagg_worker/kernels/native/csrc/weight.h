// A packed matrix, or a stack of them.
//
// Its data are [matrices][first or second panel][strips][words of an output's inputs][PANEL], padded with zeros
// to whole strips. So a thread reads two unbroken streams, which a core does faster than one.
#pragma once

#include "tile.h"

enum code { INT4, INT8, FLOAT4, FLOAT8 };  // quantized.py has the same numbers, and says what a `Scaling` means
enum { MOST_ROWS = 90 };                   // of one product, few enough that their inputs stay in cache

struct weight {
  const uint32_t *data;
  int64_t format, outputs, inputs;
  int64_t depth;  // how many numbers each output has, which is `inputs` unless there is an order
  // The rest is for the format CODES.
  int64_t code, group_size;
  const void *scales;    // [matrices][strips][groups][STRIP]
  int64_t scale_bytes;   // 4 for floats, 2 for bfloat16, and 1 for FLOAT8
  const uint8_t *zeros;  // the same shape, or NULL
  const float *factors;  // [matrices][strips][STRIP], or NULL
  const int32_t *order;  // [matrices][depth], or NULL
};

INLINE int bits_of(enum code code) { return code == INT4 || code == FLOAT4 ? 4 : 8; }

INLINE int64_t words_per_output(const struct weight *weight) {
  if (weight->format == CODES) return divide_up(weight->depth, 8) * bits_of(weight->code) / 4;
  return weight->format == FLOATS ? weight->depth : divide_up(weight->depth, 2);
}

// Does `multiply_strip` for one strip of a matrix of codes, with the same bits as if they had been unpacked.
void multiply_codes(const struct weight *weight, int64_t matrix, int64_t strip, const struct strip_product *product);
