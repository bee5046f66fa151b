// RMSNorm, the MLP's activation, scaling, and RoPE with the KV write. A piece is one token.
#include "cache.h"
#include "pool.h"

INLINE void normalize(float *out, const float *x, const float *weight, int64_t width, float eps) {
  floats squares = splat(0);
  for (int64_t index = 0; index < width; index += LANES) {
    floats some = load_some(x + index, width - index, 0);
    squares = multiply_add(some, some, squares);
  }
  float scale = 1 / sqrtf(sum_of_lanes(squares) / width + eps);
  for (int64_t index = 0; index < width; index++) out[index] = x[index] * scale * weight[index];
}

struct rms_norm {
  float *x;
  const float *update;  // is added to `x` first, unless it is NULL
  const float *weight;
  float *out;
  int64_t rows, width;
  double eps;
};

static void rms_norm_piece(const void *arguments, int64_t row, int thread) {
  (void)thread;
  const struct rms_norm *a = arguments;
  const int64_t width = a->width;
  float *x = a->x + row * width;
  if (a->update)
    for (int64_t index = 0; index < width; index++) x[index] += a->update[row * width + index];
  normalize(a->out + row * width, x, a->weight, width, a->eps);
}

EXPORT void rms_norm(struct pool *pool, const struct rms_norm *a) {
  run_pieces(pool, rms_norm_piece, a, a->rows);
}

struct silu_mul {
  const float *gate_up;
  float *out;
  int64_t rows, width;
};

static void silu_mul_piece(const void *arguments, int64_t row, int thread) {
  (void)thread;
  const struct silu_mul *a = arguments;
  const int64_t width = a->width;
  const float *gates = a->gate_up + row * 2 * width, *ups = gates + width;
  float *out = a->out + row * width;
  for (int64_t index = 0; index < width; index += LANES) {
    floats gate = load_some(gates + index, width - index, 0);
    floats up = load_some(ups + index, width - index, 0);
    store_some(out + index, width - index, gate / (1.0f + exponential(-gate)) * up);
  }
}

EXPORT void silu_mul(struct pool *pool, const struct silu_mul *a) {
  run_pieces(pool, silu_mul_piece, a, a->rows);
}

struct scale {
  float *x;
  int64_t rows, width;
  double factor;
};

static void scale_piece(const void *arguments, int64_t row, int thread) {
  (void)thread;
  const struct scale *a = arguments;
  const float factor = a->factor;
  for (int64_t index = row * a->width; index < (row + 1) * a->width; index++) a->x[index] *= factor;
}

EXPORT void scale(struct pool *pool, const struct scale *a) { run_pieces(pool, scale_piece, a, a->rows); }

struct rope_and_write {
  struct cache cache;
  const float *qkv;   // [tokens][query heads, then key heads, then value heads][head size]
  float *query;       // [tokens][heads][head size]
  const float *rope;  // [positions][cos or sin][head size / 2]
  const int32_t *positions, *cache_indices;
  int64_t tokens, heads;
  const float *query_norm, *key_norm;  // NULL if heads are not normed
  double eps;
};

static void rotate(float *restrict out, const float *head, const float *norm, const float *rope,
                   const struct rope_and_write *a) {
  const int64_t half = a->cache.head_size / 2;
  float normed[MAX_HEAD_SIZE];
  if (norm) {
    normalize(normed, head, norm, 2 * half, a->eps);
    head = normed;
  }
  for (int64_t index = 0; index < half; index++) {
    float cosine = rope[index], sine = rope[half + index];
    out[index] = head[index] * cosine - head[half + index] * sine;
    out[half + index] = head[half + index] * cosine + head[index] * sine;
  }
}

static void write_head(const struct cache *cache, char *to, const float *head) {
  const int64_t size = cache->head_size;
  if (cache->number_bytes == sizeof(float))
    memcpy(to, head, size * sizeof(float));
  else
    for (int64_t index = 0; index < size; index++) ((bfloat16 *)to)[index] = narrow(head[index]);
}

static void rope_and_write_piece(const void *arguments, int64_t token, int thread) {
  (void)thread;
  const struct rope_and_write *a = arguments;
  const struct cache *cache = &a->cache;
  const int64_t size = cache->head_size;
  const float *rope = a->rope + a->positions[token] * size;
  const float *queries = a->qkv + token * (a->heads + 2 * cache->kv_heads) * size;
  const float *keys = queries + a->heads * size, *values = keys + cache->kv_heads * size;
  for (int64_t head = 0; head < a->heads; head++)
    rotate(a->query + (token * a->heads + head) * size, queries + head * size, a->query_norm, rope, a);
  int64_t index = a->cache_indices[token];
  for (int64_t head = 0; head < cache->kv_heads; head++) {
    float key[MAX_HEAD_SIZE];
    char *to = key_at(cache, index / cache->block_size, head, index % cache->block_size);
    rotate(key, keys + head * size, a->key_norm, rope, a);
    write_head(cache, to, key);
    write_head(cache, to + value_distance(cache), values + head * size);
  }
}

EXPORT void rope_and_write(struct pool *pool, const struct rope_and_write *a) {
  run_pieces(pool, rope_and_write_piece, a, a->tokens);
}
