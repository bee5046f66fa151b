"""Turns pods, their controllers and what workers report into the observation that the policy takes."""
