"""SciPy's functions in terms of NumPy's and of primitives. SciPy itself is not imported."""
