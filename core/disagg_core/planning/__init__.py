"""This package works out how many workers the measured traffic needs. It does no I/O."""
