"""Polyfills: operations of the language, written in Python so that they are captured as the
user's code is.

CPython does `xs += ys` in C, where capture cannot follow it. So the hook calls `loops.extend`
instead, whose `for` becomes one loop in the graph however long `ys` is.
"""
