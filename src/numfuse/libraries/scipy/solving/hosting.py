"""Calls a solver that stays in SciPy, with compiled callbacks.

Its operands are frozen, so that a derivative goes around it. The lowering then gives each field of
its result the derivative that the problem implies, or one that refuses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.containers.substitutes import like
from numfuse.frontend.control import callees
from numfuse.frontend.control.regions import for_each_option
from numfuse.frontend.control.subprograms import Compiled, Subprogram
from numfuse.frontend.host import effects
from numfuse.frontend.host.callbacks import call_host
from numfuse.frontend.host.effects import Effect
from numfuse.frontend.host.expectations import ExpectedArray
from numfuse.frontend.silence import silenced
from numfuse.frontend.trace import current, refuse, tracing
from numfuse.frontend.values import structures
from numfuse.frontend.values.convert import has_tracers, traced
from numfuse.frontend.values.mixed import promoted
from numfuse.frontend.values.tracers import Choice, Opaque, Traced, TracedArray, TracedScalar, fresh
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Region, Value, emit
from numfuse.ir.types import Array, ArrayType
from numfuse.libraries.numpy.operands import FLOAT64
from numfuse.libraries.scipy.solving import calls
from numfuse.libraries.scipy.solving.intrinsics import constant
from numfuse.ops import build
from numfuse.ops.effects import HostCall
from numfuse.transforms.implicit import frozen
from numfuse.transforms.sensitivities import with_rule

_FEW_CALLS = 20  # Of a callback, by which it is judged whether compiling it pays.
_USUAL_CALLS = dict.fromkeys(("scipy.integrate.odeint", "scipy.integrate.solve_ivp"), 200)
_PRINTING = ("disp", "iprint", "ixpr", "printmessg", "verbose")  # Options.


def reals(*shape: Dim | None) -> ExpectedArray:
    return ExpectedArray(shape, FLOAT64)


def _settled(result: Any) -> Any:
    """A callback's result, with one type for all of its paths."""
    if isinstance(result := promoted(result), Choice | list | tuple | structures.Standin):
        result = current().call(np.asarray, result)
    if isinstance(result, Choice):
        result = for_each_option(result, lambda one: one if np.iscomplexobj(one) else one + 0.0)
    return calls.numbers(result, "a callback's result", kinds="biufc")


def callback(function: Any, shapes: Sequence[Any], args: Any = (), count: int = 1) -> Compiled:
    """A function of float64 arrays of these shapes, or of a Python float for each None.

    It returns `count` arrays or numbers.
    """
    calls.require(callable(function), "a callback that is no Python function")
    results: list[Traced] = []

    def body(*parameters: Value) -> list[Value]:
        given = [
            fresh(one) if one.ndim else TracedScalar(one, shape is None)
            for one, shape in zip(parameters, shapes, strict=True)
        ]
        arrays = [(one, one.cell.value) for one in given if isinstance(one, TracedArray)]
        result = current().call(function, *given, *args)
        if any(array.cell.value is not value for array, value in arrays):
            raise refuse("a solver's callback changes its argument", "change a copy of it")
        is_whole = count == 1 or (isinstance(result, tuple | list) and len(result) == count)
        calls.require(is_whole, f"a callback that does not return {count} results")
        results[:] = map(_settled, [result] if count == 1 else result)
        return [one.value for one in results]

    examples = [build.full(shape or (), 0, FLOAT64) for shape in shapes]
    region = callees.callee(body, examples, "a solver's callback")
    return Compiled(region, results[0].is_python)


def solve(name: str, solver: Any, expected: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`solver(*args, **kwargs)` at run time, where a `Compiled` stands for its callback."""
    leaves = list(structures.nested((args, kwargs)))
    others = [leaf for leaf in leaves if not isinstance(leaf, Compiled)]
    calls.require(effects.are_inert(others), "an option that is a function or an object")
    regions = tuple(one.subprogram.region for one in leaves if isinstance(one, Compiled))
    nodes = (node for region in regions for node in region.walk())
    called = [node.op.function for node in nodes if isinstance(node.op, HostCall)]
    is_pure = all(getattr(one, "effect", Effect.PURE) is Effect.PURE for one in called)
    args, kwargs = structures.map_nested(constant, (args, kwargs))
    is_silent = {*kwargs, *(kwargs.get("options") or ())}.isdisjoint(_PRINTING)
    effect = Effect.PURE if is_pure and is_silent else Effect.OUTPUT
    callbacks = tuple((region, _USUAL_CALLS.get(name, _FEW_CALLS)) for region in regions)
    return call_host(name, solver, args, kwargs, expected, effect=effect, callbacks=callbacks)


def rehearsed(solver: Any, sizes: Mapping[int, Dim | None], /, *args: Any, **kwargs: Any) -> Any:
    """What to expect of a solver, by a small problem whose `sizes` stand for the real ones."""

    def expected(item: Any) -> Any:
        if type(item) is not np.ndarray:
            return item
        return ExpectedArray(tuple(sizes.get(size) for size in item.shape), item.dtype)

    try:
        with tracing(None), silenced():
            return structures.map_nested(expected, solver(*args, **kwargs))
    except Exception as error:
        raise calls.Uncovered(f"these arguments ({error})") from None


def _first(item: Any, *_: Any) -> Any:
    return item


def without_derivative(item: Any, sources: Sequence[Value], name: str) -> Any:
    """A field that moves with the `sources` in a way that is not worked out."""
    if isinstance(item, Opaque) and not isinstance(item.example, str):
        given = (item, *map(fresh, sources))  # A host call refuses to be differentiated.
        return call_host(name, _first, given, {}, item.example, (), Effect.PURE, True)
    if not isinstance(item, Traced) or item.dtype.kind != "f":
        return item
    refusal = refuse(f"cannot differentiate `{name}`", "pass it through `stop_gradient`")

    def rule(*_: Any) -> None:
        raise CaptureError(refusal.message, refusal.where, refusal.hint)

    return like(item, with_rule(item.value, sources, rule))


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Value]]:
    """Those that are known now, and the others as values."""
    known = {name: one for name, one in options.items() if not has_tracers(one)}
    return known, {name: traced(one).value for name, one in options.items() if name not in known}


def solve_again(
    name: str,
    solver: Callable[..., Any],
    type: ArrayType,
    function: Region,
    arguments: Mapping[str, Value],
) -> Value:
    """`solver(function, **arguments)`, for a derivative. That is built outside capture."""
    subprogram, captured = Subprogram.of(function)
    run = functools.partial(_run, solver, subprogram, tuple(arguments), type.dtype)
    operands = map(frozen, (*arguments.values(), *captured))
    return emit(HostCall(name, run, (type,), may_remember=False), operands).result


def _run(solver: Any, subprogram: Any, names: Sequence[str], dtype: Any, *arrays: Array) -> Any:
    arguments = {name: array[()] for name, array in zip(names, arrays, strict=False)}
    with tracing(None):
        return [np.asarray(solver(subprogram(*arrays[len(names) :]), **arguments), dtype, "C")]
