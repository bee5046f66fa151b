"""From text to tokens and back. Workers see only token ids."""
