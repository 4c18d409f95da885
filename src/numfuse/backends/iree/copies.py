"""The copies that IREE leaves out before it writes in place.

IREE takes the only use of a tensor for its last. That is false of an argument, which the caller
keeps, and of a tensor that a loop reads from outside. It does track what loops carry.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from numfuse.stablehlo.exporting.builder import (
    Tensor,
    TextBlock,
    broadcast,
    constant,
    current_block,
    operation,
)

_written: WeakKeyDictionary[TextBlock, set[Tensor]] = WeakKeyDictionary()


def barrier(*tensors: Tensor) -> list[Tensor]:
    """The same tensors, of which IREE then knows nothing."""
    return operation("optimization_barrier", tensors, [x.type for x in tensors])


def writable(x: Tensor) -> Tensor:
    """`x`, or a copy that IREE cannot see through. That fuses with whatever computes `x`."""
    block = current_block()
    if x in _written.get(block, ()):
        return x
    while block.outer:
        if x in block.parameters:
            return x
        block = block.outer
    (always,) = barrier(constant(True))
    # A new operation each time, since an earlier copy may lie outside this loop.
    operands = [broadcast(each, x.shape) for each in (always, x, always.convert(x.dtype))]
    return operation("select", operands, [x.type], is_pure=False)[0]


def written(x: Tensor) -> Tensor:
    """Note the result of a write, which the next one in this block need not copy."""
    _written.setdefault(current_block(), set()).add(x)
    return x
