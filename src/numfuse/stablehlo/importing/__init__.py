"""Reads StableHLO: `parsing` makes plain data of the text, and rules emit it as a graph."""
