"""The engine process, which wires the scheduler, the model and transfers together."""
