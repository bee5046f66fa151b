// Drawing a token from each row of scores, and log-probabilities. A piece is one row.
//
// A draw is the reference's: the token with the largest score plus Gumbel noise, where the noise is a hash
// of the row's key and the token. The cuts of top-k and top-p are found by bisection, with no sort.
#include "pool.h"
#include "vector.h"

#define GREEDY_BELOW 1e-5f
#define LOWEST_LOGPROB -9999.0f  // JSON has no infinity

struct settings {
  float temperature, min_p, top_p, top_k;
};

// Returns the first token with the largest score, or -1 if that score, or any NaN, makes the row useless.
static int64_t best_token(const float *scores, int64_t vocabulary) {
  floats peaks = splat(-INFINITY);
  ints broken = {0};
  for (int64_t token = 0; token < vocabulary; token += LANES) {
    floats some = load_some(scores + token, vocabulary - token, -INFINITY);
    peaks = larger(some, peaks);
    broken |= some != some;
  }
  float peak = largest_lane(peaks);
  if (any(broken) || !isfinite(peak)) return -1;
  int64_t token = 0;
  while (!any(load_some(scores + token, vocabulary - token, -INFINITY) == peak)) token += LANES;
  while (scores[token] != peak) token++;
  return token;
}

// A row's scores after the temperature, with the best at 0, and their exponentials.
struct distribution {
  float *scores, *weights;
  int64_t size;  // padded to a multiple of CHAINS vectors with tokens that cannot be drawn
};

enum { CHAINS = 4 };  // independent sums, so that none waits for its last addition

// Sums the weights of the tokens whose score is at least `floor`, or else counts them.
static float amount_from(const struct distribution *row, float floor, bool weighted) {
  floats sums[CHAINS] = {0};
  for (int64_t token = 0; token < row->size; token += CHAINS * LANES)
    for (int chain = 0; chain < CHAINS; chain++) {
      int64_t at = token + chain * LANES;
      floats amounts = weighted ? load(row->weights + at) : splat(1);
      sums[chain] += choose(load(row->scores + at) >= floor, amounts, splat(0));
    }
  return sum_of_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
}

INLINE float negative_of_bits(uint32_t bits) {
  float magnitude;
  memcpy(&magnitude, &bits, sizeof magnitude);
  return -magnitude;
}

// Finds the highest floor that keeps `wanted`. The magnitudes of floats are ordered as their bits are.
static float highest_floor(const struct distribution *row, float wanted, bool weighted) {
  uint32_t low = 0, high = 0x7f800000;
  while (low < high) {
    uint32_t middle = low + (high - low) / 2;
    if (amount_from(row, negative_of_bits(middle), weighted) >= wanted)
      high = middle;
    else
      low = middle + 1;
  }
  return negative_of_bits(low);
}

// Returns the lowest score that top-k, then top-p, and min-p all keep. Ties at the floor are kept.
static float floor_of(const struct distribution *row, const struct settings *settings, int64_t vocabulary) {
  bool has_top_k = settings->top_k > 0 && settings->top_k < vocabulary;
  float floor = has_top_k ? highest_floor(row, settings->top_k, false) : -INFINITY;
  if (settings->top_p < 1) {
    float mass = amount_from(row, floor, true);
    if (has_top_k) mass -= (amount_from(row, floor, false) - settings->top_k) * expf(floor);
    floor = fmaxf(floor, highest_floor(row, settings->top_p * mass, true));
  }
  return fmaxf(floor, logf(settings->min_p));
}

INLINE floats uniform_noise(int64_t first_token, const uint32_t key[2]) {
  words bits = (words)lane_numbers() + (uint32_t)first_token;
  for (int half = 0; half < 2; half++) {
    bits += key[half];
    bits = (bits ^ bits >> 16) * 0x21f0aaadu;
    bits = (bits ^ bits >> 15) * 0x735a2d97u;
  }
  floats uniform = (__builtin_convertvector((ints)(bits >> 1), floats) + 0.5f) * 0x1p-31f;
  return choose(uniform < 1, uniform, splat(1 - 0x1p-24f));
}

// A token's noisy score is at most log(weight / uniform), so logarithms are taken only for the few
// tokens that could beat the best so far.
static int64_t draw(const struct distribution *row, float floor, const uint32_t key[2]) {
  int64_t winner = 0;
  float best = -INFINITY, bar = 0;
  for (int64_t token = 0; token < row->size; token += LANES) {
    floats uniform = uniform_noise(token, key), scores = load(row->scores + token);
    ints contenders = (scores >= floor) & (load(row->weights + token) > uniform * bar);
    if (!any(contenders)) continue;
    for (int lane = 0; lane < LANES; lane++) {
      float noisy = contenders[lane] ? scores[lane] - logf(-log1pf(-uniform[lane])) : -INFINITY;
      if (noisy > best) {
        winner = token + lane;
        best = noisy;
        bar = 0.999f * expf(best);  // a little low, for the rounding
      }
    }
  }
  return winner;
}

struct sample {
  const float *scores;
  const struct settings *settings;
  const uint32_t (*keys)[2];
  int64_t *tokens;
  int64_t rows, vocabulary;
  float *scratch;  // [threads][2][scratch size]
  int64_t scratch_size;
};

static void sample_piece(const void *arguments, int64_t index, int thread) {
  const struct sample *a = arguments;
  const float *scores = a->scores + index * a->vocabulary;
  const struct settings *settings = &a->settings[index];
  int64_t best = a->tokens[index] = best_token(scores, a->vocabulary);
  if (best < 0 || settings->temperature < GREEDY_BELOW) return;
  float *scratch = a->scratch + 2 * thread * a->scratch_size;
  struct distribution row = {scratch, scratch + a->scratch_size, a->scratch_size};
  for (int64_t token = 0; token < row.size; token += LANES) {
    int64_t left = a->vocabulary - token;
    floats some = left > 0 ? load_some(scores + token, left, -INFINITY) : splat(-INFINITY);
    some = (some - scores[best]) / settings->temperature;
    store(row.scores + token, some);
    store(row.weights + token, exponential(some));
  }
  a->tokens[index] = draw(&row, floor_of(&row, settings, a->vocabulary), a->keys[index]);
}

EXPORT const int scratch_multiple = CHAINS * LANES;

EXPORT void sample(struct pool *pool, const struct sample *a) { run_pieces(pool, sample_piece, a, a->rows); }

struct logprobs {
  const float *logits;
  const int64_t *tokens;
  int64_t *ids;   // [rows][1 + alternatives]: the row's own token, then the likeliest ones
  float *values;  // the same shape
  int64_t rows, vocabulary, alternatives;
};

// Keeps the largest logits in falling order. Of two that tie, the lower token comes first.
static void find_likeliest(int64_t *ids, int64_t count, const float *logits, int64_t vocabulary) {
  for (int64_t token = 0; count && token < vocabulary; token++) {
    if (token >= count && !(logits[token] > logits[ids[count - 1]])) continue;
    int64_t place = least(token, count - 1);
    for (; place > 0 && logits[token] > logits[ids[place - 1]]; place--) ids[place] = ids[place - 1];
    ids[place] = token;
  }
}

static void logprobs_piece(const void *arguments, int64_t row, int thread) {
  (void)thread;
  const struct logprobs *a = arguments;
  const float *logits = a->logits + row * a->vocabulary;
  int64_t best = best_token(logits, a->vocabulary), *ids = a->ids + row * (1 + a->alternatives);
  float *values = a->values + row * (1 + a->alternatives);
  float peak = best < 0 ? NAN : logits[best];
  floats totals = splat(0);
  for (int64_t token = 0; token < a->vocabulary; token += LANES)
    totals += exponential(load_some(logits + token, a->vocabulary - token, -INFINITY) - peak);
  float log_total = logf(sum_of_lanes(totals));
  ids[0] = a->tokens[row] < 0 ? 0 : a->tokens[row];
  find_likeliest(ids + 1, a->alternatives, logits, a->vocabulary);
  for (int64_t place = 0; place <= a->alternatives; place++)
    values[place] = fmaxf(logits[ids[place]] - peak - log_total, LOWEST_LOGPROB);
}

EXPORT void logprobs(struct pool *pool, const struct logprobs *a) {
  run_pieces(pool, logprobs_piece, a, a->rows);
}
