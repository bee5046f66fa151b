"""`disagg status` and `disagg wait` watch a router's URL, or a resource in the cluster."""
