"""Iterations that take SciPy's steps, written in Python so that they are captured as the user's is.

They also run as they stand, which is how each is compared with the installed SciPy before its first
use: see `calls.agrees`.
"""
