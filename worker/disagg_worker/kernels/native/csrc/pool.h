// The threads that share a kernel's work.
#pragma once

#include <stdint.h>

struct pool;

// Does one piece of a kernel's work. `thread` is below the pool's size, and may pick a scratch area.
typedef void piece_function(const void *arguments, int64_t piece, int thread);

// Returns once every piece is done. Any thread may do any piece, so no result may depend on which.
void run_pieces(struct pool *pool, piece_function *function, const void *arguments, int64_t pieces);
