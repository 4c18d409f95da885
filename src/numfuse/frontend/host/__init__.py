"""Calls from compiled code back into Python, and their effects."""
