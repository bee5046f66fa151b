"""`disagg chaos` runs a fault drill: it injects faults under load, and checks every answer."""
