"""`disagg status` and `disagg wait`, for a URL or a resource in the cluster."""
