"""`disagg plan` finds the split of workers into CTX and GEN that serves a trace best."""
