"""Moving KV blocks into and out of this worker, off the engine loop."""
