"""What the worker, the router, the operator and the command line agree on."""
