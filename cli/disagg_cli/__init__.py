"""This package is the `disagg` command."""
