"""Calls that run no Python.

A *table* (`table.py`) is a list of steps that check a call's arguments, run a program and build
its result. `steps.py` has the native code of each kind of step, and `machine.py` that which runs
tables. The code is the same for every function, so it is compiled once.
"""
