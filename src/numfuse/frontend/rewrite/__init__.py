"""Rewrites a function's syntax tree, so that its operations and control flow call hooks."""
