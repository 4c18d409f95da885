"""Random programs whose arguments are all views, of other strides in each call.

Whatever lies between a view's elements has to be left as it was.
"""

import random

import numpy as np
from properties.cases import Case
from properties.control_programs import control_program, view_program
from properties.failing_programs import failing_loop_program, failing_program
from properties.loop_programs import loop_program

GENERATORS = [control_program, loop_program, failing_program, view_program, failing_loop_program]
GAP = 101  # No element is as large.


class StridedCase(Case):
    def compiled(self, function, backend):
        fast = super().compiled(function, backend)

        def run(*arguments):
            tables = [item.base for item in arguments if getattr(item, "base", None) is not None]
            gaps = [table == GAP for table in tables]
            try:
                return fast(*arguments)
            finally:
                if any((table[at] != GAP).any() for table, at in zip(tables, gaps, strict=True)):
                    raise SystemError("memory between a view's elements was written")

        return run


def spread(values, choose, widening):
    """The same values as a view on a larger table. `widening` moves some of the strides."""
    if not isinstance(values, np.ndarray) or not values.ndim:
        return values
    order = choose.sample(range(values.ndim), values.ndim)
    steps = [choose.choice([1, 1, 2, 3, 7, -1, -2]) for _ in order]
    steps = [step * (1 + widening) if abs(step) > 2 else step for step in steps]
    lengths = [values.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    table = np.full([length + 2 + widening for length in lengths], GAP, values.dtype)
    inside = table[tuple(slice(1, length + 1) for length in lengths)]
    view = inside[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = values
    return view


def strided_program(seed):
    case, calls = GENERATORS[seed % len(GENERATORS)](seed), []
    for number, arguments in enumerate(case.calls):
        choose = random.Random(seed)
        calls.append(tuple(spread(item, choose, number * (seed % 3 == 0)) for item in arguments))
    return StridedCase(case.source, calls, case.dynamic_axes)
