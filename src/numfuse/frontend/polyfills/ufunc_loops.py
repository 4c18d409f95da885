"""The loops of a ufunc whose kernel is a Python function.

They are compiled for NumPy to call, and captured where compiled code calls the ufunc.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_Kernel = Callable[..., Any]


def elementwise(kernel: _Kernel, *operands: Any) -> None:
    inputs, out = operands[:-1], operands[-1]
    for at in range(len(out)):
        if out.ndim > 1:
            elementwise(kernel, *[array[at] for array in operands])
        else:
            out[at] = kernel(*[array[at] for array in inputs])


def generalised(kernel: _Kernel, *operands: Any) -> None:
    for at in range(len(operands[0])):
        kernel(*[array[at] for array in operands])


def folding(kernel: _Kernel, total: Any, items: Any) -> None:
    """`total` has one element."""
    held = total[0]
    for item in items:
        total[0] = kernel(held, item)
        held = total[0]


def running(kernel: _Kernel, totals: Any, items: Any) -> None:
    """`totals` has one more than `items`, and its first is set."""
    for at in range(len(items)):
        if items.ndim > 1:
            elementwise(kernel, totals[at], items[at], totals[at + 1])
        else:
            totals[at + 1] = kernel(totals[at], items[at])
