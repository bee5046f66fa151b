"""One policy drives both the operator and `disagg up`. It takes facts and the time, and does no I/O."""
