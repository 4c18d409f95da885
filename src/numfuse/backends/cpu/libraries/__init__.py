"""How the CPU does each `Routine`: mostly by calling NumPy's or SciPy's native code.

An emitter takes the `Function`, the operation, and a `Buffer` for each operand and result.
"""

from __future__ import annotations

from collections.abc import Callable

from numfuse.backends.cpu.libraries import sorting
from numfuse.ops.reductions import ArgSort, Sort
from numfuse.ops.routines import Routine

EMITTERS: dict[type[Routine], Callable[..., None]] = {
    Sort: sorting.sort,
    ArgSort: sorting.argsort,
}
