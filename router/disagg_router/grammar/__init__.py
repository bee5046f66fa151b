"""From what a request allows to a grammar that GEN can enforce, or to why there is none."""
