"""Calls of functions under `njit`, `vectorize` and `guvectorize`, through their Python source.

Numba first compiles the helper for these types, as the plain call would have it do. That gives the
signature, by which the arguments and the result are converted. The body is captured in Numba's
`dialect`, with its globals `frozen`.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from numfuse.frontend import visits
from numfuse.frontend.python import dialects
from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import is_python_number
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.ir.types import DType
from numfuse.libraries.numba import types
from numfuse.libraries.numba.dialect import Dialect, left_to_numba
from numfuse.libraries.numba.frozen import frozen
from numfuse.libraries.numba.types import converted, dtype_for, numba, type_of
from numfuse.libraries.numpy import user_ufuncs
from numfuse.libraries.numpy.operands import example, operand


def _require_worth(dispatcher: Any) -> None:
    """A helper that was tuned with threads or fast math is best left alone, outside any loop."""
    trace, options = current(), dispatcher.targetoptions
    is_tuned = options.get("parallel") or options.get("fastmath")
    is_in_loop = any(scope.index is not None for scope in trace.scope.chain())
    if dispatcher.locals or (is_tuned and trace.decisions.may_break and not is_in_loop):
        raise Unlowered
    visits.object_to(user_ufuncs.MADE_AT_RUN_TIME)


@contextlib.contextmanager
def _typing() -> Iterator[None]:
    """What Numba rejects is left to Numba, which says why."""
    try:
        yield
    except (numba("core.errors.NumbaError"), TypeError, KeyError):
        raise Unlowered from None


def _item_dtype(compiled: Any) -> DType | None:
    kinds = getattr(compiled.type_annotation, "typemap", {}).values()
    items = {kind.dtype for kind in kinds if isinstance(kind, numba("types.List"))}
    return dtype_for(*items) if len(items) == 1 and types.is_scalar_type(*items) else None


def _run(
    function: Any, compiled: Any, checks_division: bool | None, is_boxed: bool, /, *args: Any
) -> Any:
    signature = compiled.signature
    if compiled.objectmode:
        raise Unlowered
    given = [
        item if isinstance(kind, numba("types.Omitted")) else converted(item, kind)
        for item, kind in zip(args, signature.args, strict=True)
    ]
    result = Dialect(frozen(function, compiled), checks_division, _item_dtype(compiled)).run(*given)
    try:
        return converted(result, signature.return_type, is_boxed)
    except Unlowered:  # The body has been captured, so it is too late for a host call.
        raise left_to_numba(f"the result of `{function.__name__}`") from None


def call_dispatcher(dispatcher: Any, /, *args: Any, **keywords: Any) -> Any:
    _require_worth(dispatcher)
    function, options = dispatcher.py_func, dispatcher.targetoptions
    caller: Any = dialects.in_force()
    kinds, named = list(map(type_of, args)), {key: type_of(keywords[key]) for key in keywords}
    with _typing():
        bound = inspect.signature(function).bind(*args, **keywords)
        signature = types.context().resolve_function_type(type_of(dispatcher), kinds, named)
        compiled = dispatcher.overloads[signature and signature.args]
    bound.apply_defaults()
    if (
        bound.kwargs
        or len(bound.args) != len(bound.arguments)
        or inspect.isgeneratorfunction(function)
    ):
        raise Unlowered
    checks: bool | None = options.get("error_model", "python") == "python"
    if options.get("parallel") or (checks and caller and not caller.checks_division):
        checks = None
    return _run(function, compiled, checks, caller is None, *bound.args)


def _element_dtype(kind: Any) -> DType:
    return dtype_for(getattr(kind, "dtype", kind))


def _overload(dispatcher: Any, dtypes: Sequence[DType]) -> Any:
    for compiled in dispatcher.overloads.values():
        if list(map(_element_dtype, compiled.signature.args)) == list(dtypes):
            return compiled
    raise Unlowered


def _kernel(dispatcher: Any) -> Callable[..., Any]:
    def kernel(*args: Any) -> Any:
        compiled = _overload(dispatcher, [item.dtype for item in args])
        return _run(dispatcher.py_func, compiled, False, False, *args)

    return kernel


def _operands(args: Sequence[Any]) -> list[Any]:
    """Inside Numba a number has its own type, and does not adapt to an array's."""
    if dialects.in_force() is None:
        return list(map(operand, args))
    return [converted(item, type_of(item)) for item in args]


def _compile_loop(helper: Any, inputs: Sequence[Any]) -> None:
    """A ufunc with no signatures compiles a loop for operands that fit none so far."""
    samples = [example(x) if is_python_number(x) else np.empty(0, x.dtype) for x in inputs]
    if all(map(is_python_number, samples)):  # With no elements, the kernel does not run.
        samples = [np.empty(0, type(sample)) for sample in samples]
    with _typing():
        helper(*samples)


def call_ufunc(helper: Any, /, *args: Any, **keywords: Any) -> Any:
    _require_worth(helper._dispatcher)
    operands = _operands(args)
    if not helper._frozen:
        _compile_loop(helper, operands[: helper.nin])
    with dialects.using(None):
        return user_ufuncs.call(helper.ufunc, _kernel(helper._dispatcher), *operands, **keywords)


def call_generalised(helper: Any, /, *args: Any, **keywords: Any) -> Any:
    dispatcher = helper.gufunc_builder.nb_func
    _require_worth(dispatcher)
    if helper.is_dynamic or helper.gufunc_builder.writable_args:
        raise Unlowered

    def ranks(dtypes: Sequence[DType]) -> list[int]:
        return [getattr(kind, "ndim", 0) for kind in _overload(dispatcher, dtypes).signature.args]

    operands = _operands(args)
    with dialects.using(None):
        return user_ufuncs.call_generalised(
            helper.ufunc, _kernel(dispatcher), ranks, *operands, **keywords
        )
