// Reads memory as fast as a core can, which is in several streams at once.
#include <stdint.h>

typedef uint64_t line __attribute__((vector_size(64)));

uint64_t read_memory(const line *memory, uint64_t bytes) {
  uint64_t length = bytes / sizeof(line) / 4;
  line seen = {0};
  for (const line *at = memory; at < memory + length; at++)
    seen |= at[0] | at[length] | at[2 * length] | at[3 * length];
  return seen[0] | seen[1] | seen[2] | seen[3] | seen[4] | seen[5] | seen[6] | seen[7];
}
