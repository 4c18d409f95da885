"""Differentiation and batching, from graph to graph.

`forward.jvp`, `reverse.vjp` and `batching.batch` take a region and emit into the one being built,
so they nest freely. `inlining.inline_calls` must run on the finished graph.
"""
