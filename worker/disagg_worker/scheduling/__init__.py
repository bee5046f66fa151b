"""Who runs when, and who owns which block. Decisions only: no I/O, no clock, no tensors."""
