"""Runs a function that is not one graph: which of its regions are compiled, and when."""
