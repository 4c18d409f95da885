"""`jit`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack, overload

from numfuse.api import signatures
from numfuse.api.jit import Jitted
from numfuse.api.shardings import with_shardings
from numfuse.backends.protocol import Backend
from numfuse.dispatch.options import Options
from numfuse.ir.meshes import Grid

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
# `jit` takes Numba's options, so that it can stand in for `njit`. Only `fastmath` has any effect.
NUMBA_OPTIONS = frozenset(
    {"boundscheck", "cache", "debug", "error_model", "fastmath", "forceinline", "forceobj"}
    | {"inline", "locals", "looplift", "nogil", "nopython", "parallel"}
)


class _Keywords(TypedDict, total=False):
    backend: str | Backend
    strict: bool
    fast_math: bool
    static_argnames: str | Iterable[str]
    dynamic_axes: Mapping[str, Mapping[int, str]] | None
    debug_nans: bool
    mesh: Grid | None
    in_shardings: Any
    out_shardings: Any


@overload
def jit(
    function: Callable[_Parameters, _Result], /, **options: Unpack[_Keywords]
) -> Jitted[_Parameters, _Result]: ...


@overload
def jit(
    **options: Unpack[_Keywords],
) -> Callable[[Callable[_Parameters, _Result]], Jitted[_Parameters, _Result]]: ...


def jit(
    function: Any = None,
    /,
    *,
    backend: str | Backend = "cpu",
    strict: bool = False,
    fast_math: bool = False,
    static_argnames: str | Iterable[str] = (),
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    debug_nans: bool = False,
    mesh: Grid | None = None,
    in_shardings: Any = None,
    out_shardings: Any = None,
    **others: Any,
) -> Any:
    """Compile a NumPy function, method or callable object. Use it as a decorator or call it.

    `strict` refuses calls back into Python. `fast_math` allows rewrites that change rounding.
    Numbers in `static_argnames` are compiled as constants. `dynamic_axes`, such as
    `{"x": {0: "batch"}}`, compiles once for every size of those axes. With `debug_nans`, a NaN
    among the results raises FloatingPointError, which names the line that made it. With `mesh`,
    the function is partitioned, and the shardings give a `P` for its arguments and results.
    Numba's options and signatures are accepted and ignored, except that `fastmath` is `fast_math`.
    """
    for name in others.keys() - NUMBA_OPTIONS:
        raise TypeError(f"jit() got an unexpected keyword argument {name!r}")
    fast_math = fast_math or others.get("fastmath") is True
    if not callable(function) and signatures.are_given(function):
        function = None

    def compiled(target: Any) -> Any:
        if isinstance(target, staticmethod | classmethod):
            return type(target)(compiled(target.__func__))
        if not callable(target):
            raise TypeError(f"jit needs a function, not {type(target).__name__}")
        options = Options.checked(
            target, backend, strict, fast_math, static_argnames, dynamic_axes, debug_nans
        )
        if any(item is not None for item in (mesh, in_shardings, out_shardings)):
            target = with_shardings(target, mesh, in_shardings, out_shardings)
        return Jitted(target, options)

    return compiled if function is None else compiled(function)
