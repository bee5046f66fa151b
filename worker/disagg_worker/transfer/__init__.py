"""This package moves KV blocks into and out of the worker, off the engine's loop."""
