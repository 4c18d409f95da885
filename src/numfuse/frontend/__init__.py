"""Capture: a Python function in, a graph out."""
