// One layer's part of the KV cache, which is [blocks][KV heads][layers][K or V][block size][head size].
#pragma once

#include "vector.h"

enum { MAX_HEAD_SIZE = 576 };

struct cache {
  char *data;                         // the layer's first key in the first block
  int64_t block_stride, head_stride;  // in bytes
  int64_t kv_heads;
  int64_t parts;  // 2 for keys and values, and 1 for latents, whose values are the start of their keys
  int64_t block_size, head_size;
  int64_t number_bytes;  // 4 for floats, 2 for bfloat16, and 1 for float8
  double key_scale, value_scale;  // by which the numbers in float8 have been divided
};

INLINE char *key_at(const struct cache *cache, int64_t block, int64_t kv_head, int64_t offset) {
  char *page = cache->data + block * cache->block_stride + kv_head * cache->head_stride;
  return page + offset * cache->head_size * cache->number_bytes;
}

// How many bytes a token's value lies after its key.
INLINE int64_t value_distance(const struct cache *cache) {
  return (cache->parts - 1) * cache->block_size * cache->head_size * cache->number_bytes;
}
