"""NumPy's functions in terms of primitives, a file per topic."""
