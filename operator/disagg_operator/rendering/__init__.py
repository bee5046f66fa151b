"""This package turns a manifest into the Kubernetes objects that it should have. It does no I/O."""
