"""Calls of a ufunc whose kernel is a Python function, from `nf.vectorize` or from Numba.

The real ufunc chooses the loop, so the dtypes are its own. The kernel is captured once, inside
plain loops over the broadcast operands, so it is optimised and differentiated like any code.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.frontend import visits
from numfuse.frontend.control import callees
from numfuse.frontend.polyfills import ufunc_loops
from numfuse.frontend.trace import current
from numfuse.frontend.values import mixed
from numfuse.frontend.values.convert import fit, is_number, require, value_of
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.tracers import TracedArray, TracedScalar, fresh
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import DType
from numfuse.libraries.numpy.mapping import core_axes, for_each, part_at, spread
from numfuse.libraries.numpy.operands import dtype_of, one_axis, operand, strong
from numfuse.libraries.numpy.ufunc_methods import crossed
from numfuse.libraries.numpy.ufuncs import call_ufunc, loop_dtypes, promotes_as
from numfuse.ops import build

Kernel = Callable[..., Any]
MADE_AT_RUN_TIME = "it calls a function that another has wrapped"


def result_dtype(kernel: Kernel, dtypes: Sequence[DType]) -> DType:
    """What holds the kernel's result on every path."""
    found = []

    def run(*values: Value) -> list[Value]:
        result = mixed.promoted(current().call(kernel, *map(TracedScalar, values)))
        if not is_number(result):
            raise TypeError("the function of a ufunc must return a number on every path")
        found.append(dtype_of(result))
        return []

    visits.object_to(MADE_AT_RUN_TIME)
    callees.model(run, [build.constant(1, dtype) for dtype in dtypes])
    return found[-1]


def call(ufunc: np.ufunc, kernel: Kernel, /, *args: Any, **keywords: Any) -> Any:
    if keywords.get("where", True) is not True or not {"out", "dtype"}.issuperset(keywords):
        raise Unlowered  # With a mask, the kernel must not see the other elements.
    visits.object_to(MADE_AT_RUN_TIME)

    def formula(*values: Value) -> Value:
        inputs = [value.dtype for value in values]
        shape, dtype = values[0].shape, _output_of(ufunc, inputs)
        out, *arrays = (
            fresh(build.reshape(value, shape or (1,)))
            for value in (build.full(shape, 0, dtype), *values)
        )
        current().call(ufunc_loops.elementwise, kernel, *arrays, out)
        return build.reshape(out.value, shape)

    return call_ufunc(ufunc, formula, *args, **keywords)


def _output_of(ufunc: np.ufunc, inputs: Sequence[DType]) -> DType:
    """Loops that differ only in their output are left to NumPy."""
    loops = ([np.dtype(code) for code in loop.replace("->", "")] for loop in ufunc.types)
    outputs: set[DType] = {loop[-1] for loop in loops if loop[:-1] == list(inputs)}
    if len(outputs) != 1:
        raise Unlowered
    return outputs.pop()


def outer(ufunc: np.ufunc, kernel: Kernel, a: Any, b: Any, /, **keywords: Any) -> Any:
    return call(ufunc, kernel, *crossed(a, b), **keywords)


def _totals(ufunc: np.ufunc, kernel: Kernel, array: Any, axis: Any, dtype: Any) -> tuple[Any, int]:
    """The running results, with `axis` moved first, and where that axis was."""
    source = strong(array)
    if not source.ndim or isinstance(axis, tuple) or (axis is None and source.ndim > 1):
        raise Unlowered
    visits.object_to(MADE_AT_RUN_TIME)
    held = ufunc.accumulate(np.zeros(1, source.dtype), dtype=dtype).dtype  # It runs no kernel.
    if f"{held.char * 2}->{held.char}" not in ufunc.types:
        raise Unlowered
    axis = one_axis(axis or 0, source.ndim)
    rows = fresh(build.move_axis(value_of(source, held), axis, 0))
    totals = fresh(rows.value)
    current().call(ufunc_loops.running, kernel, totals, rows[1:])
    return totals, axis


def accumulate(
    ufunc: np.ufunc, kernel: Kernel, /, array: Any, axis: Any = 0, dtype: Any = None, **others: Any
) -> Any:
    if others:
        raise Unlowered
    totals, axis = _totals(ufunc, kernel, array, axis, dtype)
    return fresh(build.move_axis(totals.value, 0, axis))


def reduce(
    ufunc: np.ufunc, kernel: Kernel, /, array: Any, axis: Any = 0, dtype: Any = None, **others: Any
) -> Any:
    source = strong(array)
    if others or not source.ndim or isinstance(axis, tuple) or (axis is None and source.ndim > 1):
        raise Unlowered
    axis = one_axis(axis or 0, source.ndim)
    if ufunc.identity is None:
        message = f"zero-size array to reduction operation {ufunc.__name__} which has no identity"
        require(build.at_most(1, source.dims[axis]), ValueError, message)
    else:
        start = ufunc.reduce(np.zeros(0, source.dtype), dtype=dtype)
        shape = (*source.dims[:axis], 1, *source.dims[axis + 1 :])
        parts = [build.full(shape, start, start.dtype), value_of(source, start.dtype)]
        source = fresh(build.concatenate(parts, axis))
    totals, _ = _totals(ufunc, kernel, source, axis, dtype)
    last = part_at(totals, (dims.maximum(totals.dims[0] - 1, 0),))
    return fresh(last.value) if last.ndim else last


def call_generalised(
    ufunc: np.ufunc,
    kernel: Kernel,
    ranks: Callable[[Sequence[DType]], Sequence[int]],
    /,
    *args: Any,
    out: Any = None,
    **others: Any,
) -> Any:
    """`ranks` says, for a loop's dtypes, how many axes the kernel's arguments have."""
    given = args[ufunc.nin :] or (out if isinstance(out, tuple) else () if out is None else (out,))
    is_plain = len(args) in (ufunc.nin, ufunc.nargs) and len(given) in (0, ufunc.nout)
    if others or not is_plain or re.search(r"\b\d|\?", ufunc.signature or ""):
        raise Unlowered
    if not all(isinstance(target, TracedArray) for target in given):
        raise Unlowered
    visits.object_to(MADE_AT_RUN_TIME)
    inputs, (ins, outs) = list(map(operand, args[: ufunc.nin])), core_axes(ufunc.signature or "")
    wanted = [target.dtype for target in given] or [None] * ufunc.nout
    dtypes = loop_dtypes(ufunc, [*map(promotes_as, inputs), *wanted])
    if any(
        target.dtype != dtype for target, dtype in zip(given, dtypes[ufunc.nin :], strict=False)
    ):
        raise Unlowered
    if any(target.cell is getattr(item, "cell", None) for target in given for item in inputs):
        raise Unlowered  # NumPy may or may not copy.
    arrays = [
        item
        if isinstance(item, TracedArray) and item.dtype == dtype
        else fresh(value_of(item, dtype))
        for item, dtype in zip(inputs, dtypes, strict=False)
    ]
    shape, stretched = spread([*arrays, *given], [*ins, *outs][: len(arrays) + len(given)])
    sizes = {
        name: size
        for array, core in zip(stretched, [*ins, *outs], strict=False)
        for name, size in zip(core, array.dims[len(shape) :], strict=True)
    }
    if any(name not in sizes for core in outs for name in core):
        raise Unlowered
    shapes = [(*shape, *(sizes[name] for name in core)) for core in outs]
    for target, full in zip(given, shapes, strict=False):
        fit(target.value, full, "non-broadcastable output operand")
    results = given or [
        fresh(build.full(full, 0, dtype))
        for full, dtype in zip(shapes, dtypes[ufunc.nin :], strict=True)
    ]
    operands = [
        array[..., None] if rank > len(core) else array
        for array, core, rank in zip(
            [*stretched[: ufunc.nin], *results], [*ins, *outs], ranks(dtypes), strict=True
        )
    ]
    for_each(shape, lambda at: current().call(kernel, *(part_at(one, at) for one in operands)))
    returned = given or [item if item.ndim else TracedScalar(item.value) for item in results]
    return returned[0] if ufunc.nout == 1 else tuple(returned)


def methods(ufunc: np.ufunc, kernel: Kernel) -> dict[Any, Callable[..., Any]]:
    """The lowering of an elementwise ufunc, and those of its methods."""
    found: dict[Any, Callable[..., Any]] = {ufunc: call}
    if ufunc.nin == 2:
        found |= {ufunc.outer: outer, ufunc.reduce: reduce, ufunc.accumulate: accumulate}
    return {key: functools.partial(lower, ufunc, kernel) for key, lower in found.items()}
