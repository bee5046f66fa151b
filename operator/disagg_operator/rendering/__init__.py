"""Turns a manifest into the Kubernetes objects that it should have. Nothing here does I/O."""
