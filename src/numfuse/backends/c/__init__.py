"""Exports a function as an object file and a C header, which need no run-time library."""
