"""One contract, in `base`, and a file for each engine that keeps it."""
