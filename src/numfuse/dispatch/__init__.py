"""Finds the compiled code that fits a call, and runs it."""
