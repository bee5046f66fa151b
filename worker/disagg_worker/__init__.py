"""A worker: a front process that speaks HTTP, and an engine process for each rank of the model."""
