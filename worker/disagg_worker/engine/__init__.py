"""The engine processes, which wire the scheduler, the model, transfers and ranks together."""
