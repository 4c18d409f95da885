"""Algorithms of SciPy's, written in Python so that they are captured as the user's are."""

IS_LAZY = True
