"""Helpers for tests that look at what a program compiles to."""

import numpy as np
from harness import agree

import numfuse as nf
from numfuse.backends.cpu.backend import CPU

rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float64):
    return rng.standard_normal(shape).astype(dtype)


def loops(function, *args, exact=True, **options):
    """The "loops" text, once the results have been compared."""
    fast = nf.jit(function, strict=True, **options)
    agree(fast, function, *args, exact=exact)
    return fast.lower(*args).as_text("loops")


class Recording(CPU):
    def compile(self, graph):
        self.executable = super().compile(graph)
        return self.executable
