"""This package turns pods, their controllers and workers' reports into the policy's observation."""
