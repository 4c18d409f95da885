"""`vectorize` and `guvectorize`, which make ufuncs of Python functions.

NumPy does the broadcasting, the casting and the methods, and calls a compiled loop for each run of
elements. Compiled code that calls the ufunc captures the function instead: see `user_ufuncs`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.api import signatures
from numfuse.api.decorator import NUMBA_OPTIONS, jit
from numfuse.api.signatures import Declared, Signature
from numfuse.backends.cpu.ufuncs import InnerLoop, make_ufunc
from numfuse.dispatch.settings import is_compiling
from numfuse.errors import CaptureError
from numfuse.frontend.polyfills import ufunc_loops
from numfuse.frontend.trace import current
from numfuse.frontend.values import lowerings
from numfuse.frontend.values.convert import as_dtype, traced
from numfuse.ir.types import DType
from numfuse.libraries.numpy import user_ufuncs
from numfuse.libraries.numpy.mapping import core_axes

_Kernel = Callable[..., Any]
_Compile = Callable[[_Kernel], _Kernel]


def _compiler(options: dict[str, Any]) -> _Compile:
    if (target := options.pop("target", "cpu")) not in ("cpu", "parallel"):
        raise ValueError(f"a ufunc's target is 'cpu' or 'parallel', not {target!r}")
    for name in options.keys() - {"strict", "fast_math", *NUMBA_OPTIONS}:
        raise TypeError(f"a ufunc has no option {name!r}")
    return functools.partial(jit, **options)


def _finished(ufunc: np.ufunc, kernel: _Kernel, lower: dict[Any, _Kernel]) -> np.ufunc:
    for name in ("__module__", "__qualname__"):  # So that it pickles, where NumPy allows these.
        with contextlib.suppress(AttributeError):
            setattr(ufunc, name, getattr(kernel, name))
    for key, lowering in lower.items():
        lowerings.FUNCTIONS[key] = lowerings.Lowering(
            ufunc.__name__, lowering, creates=True, is_taught=True
        )
    return ufunc


def _titles(kernel: _Kernel) -> tuple[str, str]:
    return getattr(kernel, "__name__", "ufunc"), inspect.getdoc(kernel) or ""


def _result_dtype(kernel: _Kernel, dtypes: Sequence[DType]) -> DType:
    if is_compiling():
        return user_ufuncs.result_dtype(kernel, dtypes)
    found = []
    try:
        jit(lambda: found.append(user_ufuncs.result_dtype(kernel, dtypes)), strict=True).lower()
    except CaptureError as error:
        error.add_note("A signature with a result type would let this function run in Python.")
        raise
    return found[-1]


def _elementwise(
    kernel: _Kernel, declared: Sequence[Signature], identity: Any, compile: _Compile
) -> np.ufunc:
    loops = {}
    for parameters, result in declared:
        if len(parameters) != len(declared[0].parameters) or not parameters:
            raise TypeError("each signature needs the same number of parameters, and at least one")
        if any(one.rank for one in (*parameters, result) if one):
            raise TypeError("`vectorize` takes numbers: for arrays, use `guvectorize`")
        inspect.signature(kernel).bind(*parameters)
        inputs = [one.dtype for one in parameters]
        dtypes = (*inputs, result.dtype if result else _result_dtype(kernel, inputs))
        ways = ufunc_loops.elementwise, ufunc_loops.folding, ufunc_loops.running
        loops[dtypes] = InnerLoop(kernel, *map(compile, ways))  # type: ignore[arg-type]
    ufunc = make_ufunc(*_titles(kernel), loops, [()] * len(dtypes), 1, None, identity)
    return _finished(ufunc, kernel, user_ufuncs.methods(ufunc, kernel))


def _generalised(
    kernel: _Kernel, declared: Sequence[Signature], layout: str, compile: _Compile
) -> np.ufunc:
    inputs, outputs = core_axes(layout)
    if "?" in layout:
        raise TypeError("a layout cannot have optional axes")
    cores, loops, ranks = [*inputs, *outputs], {}, {}
    for parameters, result in declared:
        if result or len(parameters) != len(cores):
            raise TypeError(
                f"{layout!r} needs signatures with {len(cores)} parameters and no result"
            )
        for at, (one, core) in enumerate(zip(parameters, cores, strict=True)):
            if one.rank != (len(core) or 1) and (one.rank or core or at >= len(inputs)):
                raise TypeError(f"parameter {at + 1} has the wrong number of axes for {layout!r}")
        inspect.signature(kernel).bind(*parameters)
        dtypes = tuple(one.dtype for one in parameters)
        units = tuple(at for at, one in enumerate(parameters) if one.rank > len(cores[at]))
        loops[dtypes] = InnerLoop(kernel, compile(ufunc_loops.generalised), unit_axes=units)
        ranks[dtypes] = [one.rank for one in parameters]
    ufunc = make_ufunc(*_titles(kernel), loops, cores, len(outputs), layout, None)
    lower = functools.partial(
        user_ufuncs.call_generalised, ufunc, kernel, lambda dtypes: ranks[tuple(dtypes)]
    )
    return _finished(ufunc, kernel, {ufunc: lower})


def _dtype(item: Any) -> DType:
    if is_compiling():
        return traced(item).dtype
    return as_dtype(
        (item.dtype if hasattr(item, "dtype") else np.asarray(item).dtype).newbyteorder("=")
    )


def _apply(function: _Kernel, /, *args: Any, **keywords: Any) -> Any:
    if is_compiling():
        return current().call(function, *args, **keywords)
    return function(*args, **keywords)


class DynamicUfunc:
    """Makes a ufunc for each combination of dtypes that it meets."""

    def __init__(self, kernel: _Kernel, make: Callable[[Sequence[DType]], np.ufunc], count: int):
        functools.update_wrapper(self, kernel, updated=())
        self._make, self._count = functools.cache(make), count

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        out = keywords.get("out", ())
        typed = (*args, *(out if isinstance(out, tuple) else [out]))[: self._count]
        if len(typed) < self._count:
            raise TypeError(f"this ufunc needs {self._count} operands, to learn their dtypes")
        return _apply(self._make(tuple(map(_dtype, typed))), *args, **keywords)

    def _carrying(self, name: str, array: Any, args: Any, keywords: dict[str, Any]) -> Any:
        """These methods need a loop whose result has the dtype of its operands."""
        given = keywords.get("dtype")
        dtype = _dtype(array) if given is None else as_dtype(given)
        dtype = np.dtype(self._make((dtype, dtype)).types[0][-1])
        return _apply(getattr(self._make((dtype, dtype)), name), array, *args, **keywords)

    def reduce(self, array: Any, *args: Any, **keywords: Any) -> Any:
        return self._carrying("reduce", array, args, keywords)

    def accumulate(self, array: Any, *args: Any, **keywords: Any) -> Any:
        return self._carrying("accumulate", array, args, keywords)

    def reduceat(self, array: Any, *args: Any, **keywords: Any) -> Any:
        return self._carrying("reduceat", array, args, keywords)

    def outer(self, a: Any, b: Any, /, **keywords: Any) -> Any:
        return _apply(self._make((_dtype(a), _dtype(b))).outer, a, b, **keywords)

    def at(self, a: Any, indices: Any, /, *others: Any) -> None:
        _apply(self._make(tuple(map(_dtype, (a, *others)))).at, a, indices, *others)

    def __reduce__(self) -> str:
        return str(vars(self)["__qualname__"])


lowerings.CALLABLES[__name__, DynamicUfunc.__name__] = DynamicUfunc.__call__


def vectorize(types: Any = (), /, *, identity: Any = None, **options: Any) -> Any:
    """Make a ufunc of a function of numbers, as `numba.vectorize` does.

    With signatures, such as `["float64(float64, float64)"]`, the result is a real `np.ufunc`.
    Without, it makes one for the dtypes of each call. `identity` is a number, or "reorderable" for
    a function with none that may reduce several axes. `strict` and `fast_math` are as for `jit`.
    """
    compile = _compiler(options)
    if isinstance(identity, str) and identity != "reorderable":
        raise ValueError(f"identity is a number or 'reorderable', not {identity!r}")
    declared = [] if callable(types) else signatures.parse_all(types)

    def decorate(kernel: _Kernel) -> Any:
        if declared:
            return _elementwise(kernel, declared, identity, compile)

        def make(dtypes: Sequence[DType]) -> np.ufunc:
            return _elementwise(
                kernel, [Signature(tuple(map(Declared, dtypes)))], identity, compile
            )

        return DynamicUfunc(kernel, make, len(inspect.signature(kernel).parameters))

    return decorate(types) if callable(types) else decorate


def guvectorize(
    types: Any, layout: str | None = None, /, **options: Any
) -> Callable[[_Kernel], Any]:
    """Make a generalised ufunc of a function that fills its last arguments, as Numba does.

    The layout is NumPy's, such as `"(n),()->(n)"`. An output with no axes is passed as an array
    of one element. With the layout alone, each call must be given its outputs.
    """
    compile = _compiler(options)
    declared, axes = ([], types) if layout is None else (signatures.parse_all(types), layout)
    if not isinstance(axes, str) or axes.count("->") != 1:
        raise TypeError("`guvectorize` needs a layout, such as '(n),()->(n)'")
    inputs, outputs = core_axes(axes)
    ranks = [*map(len, inputs), *(len(core) or 1 for core in outputs)]

    def decorate(kernel: _Kernel) -> Any:
        if declared:
            return _generalised(kernel, declared, axes, compile)

        def make(dtypes: Sequence[DType]) -> np.ufunc:
            return _generalised(
                kernel, [Signature(tuple(map(Declared, dtypes, ranks)))], axes, compile
            )

        return DynamicUfunc(kernel, make, len(ranks))

    return decorate
