"""The model: its files, weights, forward pass and sampling. It knows tensors, and no requests."""
