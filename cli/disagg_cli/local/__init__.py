"""A deployment as processes on this machine."""
