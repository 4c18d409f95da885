"""Branches, loops and exceptions as regions, and the joins where their paths meet."""
