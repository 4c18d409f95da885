"""Keeps the rounding error of a deep product from growing with its depth.

A method adds one partial product after another to its totals. Once a float32 total is 100,000 times
its terms, each addition rounds off a part in 300 of the term. So now and then the totals move to a
second array, and only what that addition rounded off stays behind, as in Kahan's summation: moving
3.3 to 16,777,216 makes that 16,777,220, and leaves -0.7. The last move brings the whole sum back.
"""

from __future__ import annotations

from numfuse.backends.codegen.llvm.builder import I1, I64, POINTER, Builder, Index, Value
from numfuse.backends.codegen.matmul.descriptor import Matrix
from numfuse.backends.codegen.matmul.machine import Machine

MOST_PLAIN_STEPS = 1024  # So many additions need no help.
_RUN = 256  # The additions between two moves.


class Compensation:
    def __init__(self, machine: Machine) -> None:
        builder = machine.function("compensate", [POINTER, I64, POINTER, I64, I64, I64, I1, I1])
        totals, stride, saved, saved_stride, rows, columns, is_first, is_last = builder.arguments
        element, zero = machine.element, machine.element(0)
        with builder.loop(0, rows) as down, builder.loop(0, columns) as across:
            here, there = (down.index * step + across.index for step in (stride, saved_stride))
            recent = builder.read(element, totals, here)
            before = builder.select(is_first, zero, builder.read(element, saved, there))
            after = builder.fadd(before, recent)
            lost = builder.fsub(recent, builder.fsub(after, before))
            is_finite = builder.fcmp_ordered("==", builder.fsub(lost, lost), zero)
            lost = builder.select(is_finite, lost, zero)
            builder.write(after, saved, there)
            builder.write(builder.select(is_last, after, lost), totals, here)
        self._function = builder.finish()

    def after_step(
        self,
        builder: Builder,
        step: Index,
        steps: Index,
        totals: Matrix,
        saved: Matrix,
        shape: tuple[Value, Value],
    ) -> None:
        """Follows each of `steps` additions to the totals. `saved` need not be initialised."""
        with builder.if_then(steps > MOST_PLAIN_STEPS):
            is_last = (step + 1).equals(steps)
            with builder.if_then(builder.or_((step + 1 & _RUN - 1).equals(0), is_last)):
                places = [
                    x for at in (totals, saved) for x in (at.data, builder.index(at.row_stride))
                ]
                builder.call(self._function, [*places, *shape, step < _RUN, is_last])
