// Causal, grouped-query attention over the paged cache, for prefill, decode and drafts alike.
//
// A piece is up to QUERIES queries of one row that share a KV head. It walks the row's blocks in tiles of
// KEYS keys, and folds each tile into a running softmax. Tiles begin at multiples of KEYS, and a key that
// a query may not see adds exactly nothing to it. So a query's result has the same bits however its
// sequence was cut into steps.
//
// No copy of a sequence is gathered. Only the tile in hand is laid out for `multiply_strip`, on the stack.
#include <float.h>

#include "cache.h"
#include "pool.h"
#include "rows.h"
#include "tile.h"

enum { QUERIES = 120, KEYS = 64 };

struct attention {
  struct cache cache;
  struct rows rows;
  const float *query;  // [tokens][heads][head size]
  float *out;          // [tokens][heads][value size]
  int64_t heads;
  double scale;
  int64_t window;
  const float *sinks;  // or NULL
  int64_t value_size;
};

// The running softmax of a piece's queries.
struct softmax {
  float peaks[QUERIES];
  floats totals[QUERIES];               // the sum of each query's weights, lane by lane
  float sums[QUERIES * MAX_HEAD_SIZE];  // the weighted values, each padded to whole strips
};

typedef uint32_t quad __attribute__((vector_size(16)));
#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (quad){__VA_ARGS__})
#endif

// Lays four keys out as four neighbouring columns of a panel.
INLINE void transpose_four(uint32_t *columns, const char *const keys[4], int64_t key_words) {
  int64_t word = 0;
  for (; word + 4 <= key_words; word += 4) {
    quad in[4];
    for (int key = 0; key < 4; key++) memcpy(&in[key], keys[key] + 4 * word, sizeof(quad));
    quad low01 = SHUFFLE(in[0], in[1], 0, 4, 1, 5), high01 = SHUFFLE(in[0], in[1], 2, 6, 3, 7);
    quad low23 = SHUFFLE(in[2], in[3], 0, 4, 1, 5), high23 = SHUFFLE(in[2], in[3], 2, 6, 3, 7);
    quad out[4] = {SHUFFLE(low01, low23, 0, 1, 4, 5), SHUFFLE(low01, low23, 2, 3, 6, 7),
                   SHUFFLE(high01, high23, 0, 1, 4, 5), SHUFFLE(high01, high23, 2, 3, 6, 7)};
    for (int row = 0; row < 4; row++) memcpy(columns + (word + row) * PANEL, &out[row], sizeof(quad));
  }
  for (; word < key_words; word++)
    for (int key = 0; key < 4; key++) memcpy(columns + word * PANEL + key, keys[key] + 4 * word, 4);
}

// Finds the keys of the tile at `tile` that lie from `oldest` to `end`, and starts to fetch them and their
// values. The last one stands in for the others, whose memory is not the row's and may hold a NaN.
static void locate(const char *keys[KEYS], const struct cache *cache, const int32_t *table, int64_t kv_head,
                   int64_t tile, int64_t oldest, int64_t end) {
  const int64_t skipped = most(0, oldest - tile), count = least(KEYS, end - tile);
  int64_t block = (tile + skipped) / cache->block_size, offset = (tile + skipped) % cache->block_size;
  for (int64_t key = skipped; key < count; key++) {
    keys[key] = key_at(cache, table[block], kv_head, offset);
    for (int64_t byte = 0; byte < cache->head_size * cache->number_bytes; byte += 64) {
      __builtin_prefetch(keys[key] + byte, 0, 2);
      __builtin_prefetch(keys[key] + value_distance(cache) + byte, 0, 2);
    }
    if (++offset == cache->block_size) {
      block++;
      offset = 0;
    }
  }
  for (int64_t key = 0; key < skipped; key++) keys[key] = keys[count - 1];
  for (int64_t key = count; key < KEYS; key++) keys[key] = keys[count - 1];
}

// Copies a tile in float8 to `room`, as one block in bfloat16, which holds it exactly.
static void widen_tile(bfloat16 *room, const char *keys[KEYS], int64_t count, const struct cache *cache) {
  const int64_t size = cache->head_size;
  for (int64_t key = 0; key < count; key++) {
    for (int64_t part = 0; part < cache->parts; part++) {
      const char *from = keys[key] + part * value_distance(cache);
      bfloat16 *to = room + (part * KEYS + key) * size;
      int64_t index = 0;
      for (; index + LANES <= size; index += LANES) {
        const halves some = __builtin_convertvector((words)float8_at_top(load_bytes(from + index) << 24) >> 16, halves);
        memcpy(to + index, &some, sizeof some);
      }
      for (; index < size; index++) to[index] = narrow(float8_at_top((words){(uint8_t)from[index]} << 24)[0]);
    }
  }
  for (int64_t key = 0; key < KEYS; key++) keys[key] = (const char *)(room + least(key, count - 1) * size);
}

static void score(float scores[][KEYS], const float *queries, int64_t query_count, const char *const *keys,
                  int64_t key_count, const struct cache *cache) {
  const int64_t key_words = cache->head_size * cache->number_bytes / 4;
  _Alignas(64) uint32_t strip[STRIP * MAX_HEAD_SIZE];
  for (int64_t first = 0; first < key_count; first += STRIP) {
    for (int key = 0; key < STRIP; key += 4)
      transpose_four(strip + key / PANEL * PANEL * key_words + key % PANEL, keys + first + key, key_words);
    multiply_strip(&(struct strip_product){
        .format = cache->number_bytes == sizeof(float) ? FLOATS : WIDENED_PAIRS,
        .rows = query_count,
        .depth = cache->head_size,
        .left = queries,
        .left_stride = cache->head_size,
        .right = strip,
        .right_stride = PANEL,
        .panel_stride = PANEL * key_words,
        .out = scores[0] + first,
        .out_stride = KEYS,
    });
  }
}

// Turns one query's scores into weights, of which those from `first` to `end` count, and rescales its sums.
static void weigh(struct softmax *softmax, int64_t query, float *scores, int64_t first, int64_t end,
                  int64_t padded) {
  for (int key = 0; (first > 0 || end < KEYS) && key < KEYS; key += LANES) {
    ints seen = (lane_numbers() + key >= (int32_t)first) & (lane_numbers() + key < (int32_t)end);
    store(scores + key, choose(seen, load(scores + key), splat(-INFINITY)));
  }
  floats peaks = splat(softmax->peaks[query]);
  for (int key = 0; key < KEYS; key += LANES) peaks = larger(load(scores + key), peaks);
  if (any(peaks > softmax->peaks[query])) {
    float peak = largest_lane(peaks), *sums = softmax->sums + query * padded;
    floats decay = exponential(splat(softmax->peaks[query] - peak));
    for (int64_t index = 0; index < padded; index += LANES) store(sums + index, load(sums + index) * decay);
    softmax->totals[query] *= decay;
    softmax->peaks[query] = peak;
  }
  floats total = softmax->totals[query], peak = splat(softmax->peaks[query]);
  for (int key = 0; key < KEYS; key += LANES) {
    floats weights = exponential(load(scores + key) - peak);
    store(scores + key, weights);
    total += weights;
  }
  softmax->totals[query] = total;
}

// Copies some columns of each value, which lie `distance` bytes after its key.
INLINE void copy_values(float strip[restrict][STRIP], const char *const *keys, int64_t key_count,
                        int64_t distance, int64_t columns, const struct cache *cache) {
  const bool is_wide = cache->number_bytes == sizeof(float);
  for (int64_t key = 0; key < key_count; key++) {
    const bfloat16 *restrict value = (const bfloat16 *)(keys[key] + distance);
    if (is_wide)
      memcpy(strip[key], value, columns * sizeof(float));
    else
      for (int64_t index = 0; index < columns; index++) strip[key][index] = widen(value[index]);
  }
}

static void add_values(float *sums, float weights[][KEYS], int64_t query_count, const char *const *keys,
                       int64_t key_count, const struct cache *cache, int64_t value_size) {
  const int64_t padded = divide_up(value_size, STRIP) * STRIP;
  _Alignas(64) float strip[KEYS][STRIP];
  for (int64_t first = 0; first < padded; first += STRIP) {
    const int64_t columns = least(STRIP, value_size - first);
    const int64_t distance = value_distance(cache) + first * cache->number_bytes;
    if (columns == STRIP) {  // the compiler makes the most of a constant width
      copy_values(strip, keys, key_count, distance, STRIP, cache);
    } else {
      memset(strip, 0, sizeof strip);
      copy_values(strip, keys, key_count, distance, columns, cache);
    }
    multiply_strip(&(struct strip_product){
        .format = FLOATS,
        .rows = query_count,
        .depth = key_count,
        .left = weights,
        .left_stride = KEYS,
        .right = (const uint32_t *)strip,
        .right_stride = STRIP,
        .panel_stride = PANEL,
        .start = sums + first,
        .start_stride = padded,
        .out = sums + first,
        .out_stride = padded,
    });
  }
}

// Numbers a KV head's pieces so that every row has enough of them, and at most one too many.
INLINE int64_t first_piece_of(const struct attention *a, int64_t row) {
  return a->rows.starts[row] * (a->heads / a->cache.kv_heads) / QUERIES + row;
}

static int64_t row_of(const struct attention *a, int64_t piece) {
  int64_t low = 0, high = a->rows.count;
  while (high - low > 1) {
    int64_t middle = (low + high) / 2;
    *(first_piece_of(a, middle) <= piece ? &low : &high) = middle;
  }
  return low;
}

// A row's queries are numbered token by token, and within a token by the heads that share the KV head.
static void attend(const struct attention *a, int64_t row, int64_t kv_head, int64_t first, int64_t count) {
  const struct cache *cache = &a->cache;
  const int64_t size = cache->head_size, padded = divide_up(a->value_size, STRIP) * STRIP;
  const int64_t group = a->heads / cache->kv_heads;
  const int64_t first_position = position_of(&a->rows, row);
  const float scale = a->scale * cache->key_scale;
  _Alignas(64) float queries[QUERIES * MAX_HEAD_SIZE], scores[QUERIES][KEYS];
  int64_t vectors[QUERIES], positions[QUERIES];
  struct softmax softmax;
  for (int64_t query = 0; query < count; query++) {
    int64_t token = (first + query) / group, head = kv_head * group + (first + query) % group;
    vectors[query] = (a->rows.starts[row] + token) * a->heads + head;
    positions[query] = first_position + token;
    for (int64_t index = 0; index < size; index++)
      queries[query * size + index] = a->query[vectors[query] * size + index] * scale;
    // The peak is finite, because a window may hide the whole first tile from a query.
    softmax.peaks[query] = a->sinks ? a->sinks[head] : -FLT_MAX;
    softmax.totals[query] = (floats){a->sinks ? 1 : 0};
  }
  memset(softmax.sums, 0, count * padded * sizeof(float));

  const int32_t *table = table_of(&a->rows, row);
  const int64_t oldest = most(0, positions[0] + 1 - a->window), length = positions[count - 1] + 1;
  const int64_t first_tile = oldest / KEYS * KEYS;
  const bool is_float8 = cache->number_bytes == 1;
  bfloat16 room[2 * KEYS * MAX_HEAD_SIZE];
  struct cache widened = *cache;
  widened.block_size = KEYS;
  widened.number_bytes = sizeof(bfloat16);
  const struct cache *source = is_float8 ? &widened : cache;
  const char *tiles[2][KEYS];
  locate(tiles[first_tile / KEYS % 2], cache, table, kv_head, first_tile, oldest, length);
  for (int64_t key = first_tile; key < length; key += KEYS) {
    const char **keys = tiles[key / KEYS % 2], **next_keys = tiles[1 - key / KEYS % 2];
    int64_t key_count = least(KEYS, length - key), next = key + KEYS;
    if (next < length) locate(next_keys, cache, table, kv_head, next, oldest, length);
    if (is_float8) widen_tile(room, keys, key_count, cache);
    score(scores, queries, count, keys, key_count, source);
    for (int64_t query = 0; query < count; query++) {
      int64_t end = positions[query] + 1 - key;
      weigh(&softmax, query, scores[query], most(0, end - a->window), end, padded);
    }
    add_values(softmax.sums, scores, count, keys, key_count, source, a->value_size);
  }

  for (int64_t query = 0; query < count; query++) {
    float total = sum_of_lanes(softmax.totals[query]) / (float)cache->value_scale;
    float *out = a->out + vectors[query] * a->value_size;
    for (int64_t index = 0; index < a->value_size; index++)
      out[index] = softmax.sums[query * padded + index] / total;
  }
}

static void attention_piece(const void *arguments, int64_t piece, int thread) {
  (void)thread;
  const struct attention *a = arguments;
  int64_t per_head = first_piece_of(a, a->rows.count), row = row_of(a, piece % per_head);
  int64_t first = (piece % per_head - first_piece_of(a, row)) * QUERIES;
  int64_t queries = tokens_in(&a->rows, row) * (a->heads / a->cache.kv_heads);
  if (first < queries) attend(a, row, piece / per_head, first, least(QUERIES, queries - first));
}

EXPORT void attention(struct pool *pool, const struct attention *a) {
  run_pieces(pool, attention_piece, a, first_piece_of(a, a->rows.count) * a->cache.kv_heads);
}
