"""An engine process wires together the scheduler, the model, the transfers and the other ranks."""
