"""The operations of a transformer over a paged cache: Triton on a GPU, torch on a CPU."""
