"""The one policy that drives the operator and `disagg up`. It takes facts and the time, and does no I/O."""
