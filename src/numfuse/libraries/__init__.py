"""The functions of NumPy, SciPy and the standard library, in terms of primitives."""
