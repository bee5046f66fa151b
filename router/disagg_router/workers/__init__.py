"""Finding workers, choosing a pair, and running attempts on it."""
