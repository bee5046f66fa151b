"""This package runs a deployment as processes on this machine."""
