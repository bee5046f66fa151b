// Products with a packed weight or with the chosen ones of a stack,
// and looking up its rows as embeddings.
//
// A packed weight is [first or second panel][strips][words of an output's inputs][PANEL], padded with zeros
// to whole strips. So a thread reads two unbroken streams, which a core does faster than one.
#include "pool.h"
#include "tile.h"

enum { PIECE_ROWS = 90 };  // few enough that their inputs stay in cache from one strip to the next

EXPORT const int panel_columns = PANEL;
EXPORT const int strip_columns = STRIP;
EXPORT const int multiplies_pairs = MULTIPLIES_PAIRS;

struct weight {
  const uint32_t *data;
  int64_t format, outputs, inputs;
};

INLINE int64_t words_per_output(const struct weight *weight) {
  return weight->format == FLOATS ? weight->inputs : divide_up(weight->inputs, 2);
}

struct product {
  struct weight weight;
  const float *bias;  // padded like the weight, or NULL
  const void *x;      // floats, but from `narrow_rows` if the format is PAIRS
  float *out;
  int64_t rows;
  int64_t heads;  // a row has inputs and outputs for this many, and the weight is a stack of as many
};

INLINE int64_t padded_outputs(const struct weight *weight) { return divide_up(weight->outputs, STRIP) * STRIP; }

static void product_piece(const void *arguments, int64_t piece, int thread) {
  (void)thread;
  const struct product *a = arguments;
  const struct weight *weight = &a->weight;
  int64_t strips = divide_up(weight->outputs, STRIP), blocks = divide_up(a->rows, PIECE_ROWS);
  int64_t strip = piece % strips, block = piece / strips % blocks, head = piece / strips / blocks;
  int64_t first_row = a->rows * block / blocks, rows = a->rows * (block + 1) / blocks - first_row;
  int64_t depth = words_per_output(weight), x_words = weight->format == PAIRS ? depth : weight->inputs;
  int64_t x_stride = a->heads * x_words, out_stride = a->heads * weight->outputs;
  int64_t columns = least(STRIP, weight->outputs - strip * STRIP);
  float *out = a->out + first_row * out_stride + head * weight->outputs + strip * STRIP;
  float ragged[PIECE_ROWS][STRIP];
  multiply_strip(&(struct strip_product){
      .format = weight->format,
      .rows = rows,
      .depth = weight->inputs,
      .left = (const float *)a->x + first_row * x_stride + head * x_words,
      .left_stride = x_stride,
      .right = weight->data + (head * padded_outputs(weight) + strip * PANEL) * depth,
      .right_stride = PANEL,
      .panel_stride = strips * PANEL * depth,
      .start = a->bias ? a->bias + strip * STRIP : NULL,
      .out = columns == STRIP ? out : ragged[0],
      .out_stride = columns == STRIP ? out_stride : STRIP,
      .streams = true,
  });
  if (columns < STRIP)
    for (int64_t row = 0; row < rows; row++)
      memcpy(out + row * out_stride, ragged[row], columns * sizeof(float));
}

EXPORT void product(struct pool *pool, const struct product *a) {
  const int64_t strips = divide_up(a->weight.outputs, STRIP);
  run_pieces(pool, product_piece, a, a->heads * strips * divide_up(a->rows, PIECE_ROWS));
}

struct grouped_product {
  struct weight first;  // the other experts' follow it
  const float *biases;  // or NULL
  const float *x;       // or pairs, as in a plain product
  float *out;
  const int32_t *starts;
  int64_t experts;
};

struct grouped_pieces {
  const struct grouped_product *product;
  const int64_t *firsts;  // each expert's first piece
};

static void grouped_piece(const void *arguments, int64_t piece, int thread) {
  const struct grouped_pieces *pieces = arguments;
  const struct grouped_product *a = pieces->product;
  int64_t expert = 0;
  while (pieces->firsts[expert + 1] <= piece) expert++;
  struct product own = {.weight = a->first, .rows = a->starts[expert + 1] - a->starts[expert], .heads = 1};
  int64_t depth = words_per_output(&own.weight);
  own.weight.data += expert * padded_outputs(&own.weight) * depth;
  own.bias = a->biases ? a->biases + expert * padded_outputs(&own.weight) : NULL;
  own.x = a->x + a->starts[expert] * (own.weight.format == PAIRS ? depth : own.weight.inputs);
  own.out = a->out + a->starts[expert] * own.weight.outputs;
  product_piece(&own, piece - pieces->firsts[expert], thread);
}

EXPORT void grouped_product(struct pool *pool, const struct grouped_product *a) {
  int64_t firsts[a->experts + 1], strips = divide_up(a->first.outputs, STRIP);
  firsts[0] = 0;
  for (int64_t expert = 0; expert < a->experts; expert++)
    firsts[expert + 1] = firsts[expert] + strips * divide_up(a->starts[expert + 1] - a->starts[expert], PIECE_ROWS);
  run_pieces(pool, grouped_piece, &(struct grouped_pieces){a, firsts}, firsts[a->experts]);
}

struct narrow_rows {
  const float *x;
  bfloat16 *out;  // each row is padded with a zero to whole pairs
  int64_t rows, width;
};

static void narrow_piece(const void *arguments, int64_t row, int thread) {
  (void)thread;
  const struct narrow_rows *a = arguments;
  const int64_t width = a->width;
  const float *x = a->x + row * width;
  bfloat16 *out = a->out + row * (width + width % 2);
  for (int64_t index = 0; index < width; index++) out[index] = narrow(x[index]);
  if (width % 2) out[width] = 0;
}

EXPORT void narrow_rows(struct pool *pool, const struct narrow_rows *a) {
  run_pieces(pool, narrow_piece, a, a->rows);
}

struct embed {
  struct weight weight;
  const int32_t *tokens;
  float *out;
  int64_t count;
  int64_t first_token;  // the one in the weight's first row. A token that it lacks gets zeros.
};

static void embed_piece(const void *arguments, int64_t index, int thread) {
  (void)thread;
  const struct embed *a = arguments;
  const struct weight *weight = &a->weight;
  int64_t row = a->tokens[index] - a->first_token;
  float *out = a->out + index * weight->inputs;
  if (row < 0 || row >= weight->outputs) {
    memset(out, 0, weight->inputs * sizeof(float));
    return;
  }
  int64_t panel = row / PANEL % 2 * divide_up(weight->outputs, STRIP) + row / STRIP;
  const uint32_t *column = weight->data + panel * PANEL * words_per_output(weight) + row % PANEL;
  for (int64_t input = 0; input < weight->inputs; input++) {
    if (weight->format == FLOATS)
      memcpy(out + input, column + input * PANEL, sizeof(float));
    else
      out[input] = widen(column[input / 2 * PANEL] >> input % 2 * 16);
  }
}

EXPORT void embed(struct pool *pool, const struct embed *a) { run_pieces(pool, embed_piece, a, a->count); }
