"""Graph breaks: CPython runs a function's own statements, and calls compiled regions for some."""
