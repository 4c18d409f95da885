"""Writes a graph as StableHLO text. `module.py` is the way in, and `lowering.py` has the table."""
