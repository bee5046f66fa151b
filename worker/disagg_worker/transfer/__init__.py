"""Moving KV blocks into this worker, off the engine loop."""
