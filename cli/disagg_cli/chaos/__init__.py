"""`disagg chaos`: a fault drill."""
