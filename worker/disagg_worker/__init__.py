"""A worker: a front process that speaks HTTP, and an engine process that runs the model."""
