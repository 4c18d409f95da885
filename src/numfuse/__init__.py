"""A compiler for ordinary NumPy code."""
