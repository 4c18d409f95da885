"""Explicit calls from compiled code back into Python."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from numfuse.frontend.boundary.signature import ArraySpec
from numfuse.frontend.host.callbacks import call_host
from numfuse.frontend.host.expectations import ExpectedArray
from numfuse.frontend.python.hosting import call_in_python
from numfuse.frontend.trace import active
from numfuse.frontend.values import lowerings, structures
from numfuse.frontend.values.convert import as_dtype, as_shape
from numfuse.frontend.values.tracers import Traced

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _expected(spec: Any) -> ExpectedArray | None:
    if spec is None:
        return None
    if not isinstance(spec, ArraySpec | Traced):
        raise TypeError(
            f"a result spec holds ArraySpecs, arrays or None, not {type(spec).__name__}"
        )
    if isinstance(spec, Traced):
        return ExpectedArray(spec.dims, as_dtype(spec.dtype), declared=True)
    sizes = tuple(None if size is None else as_shape(size)[0] for size in spec.shape)
    return ExpectedArray(sizes, as_dtype(spec.dtype), declared=True)


def host_call(fn: Callable[..., Any], result_spec: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn(*args, **kwargs)` in Python, in order, each time compiled code gets here.

    `result_spec` describes the result: an `ArraySpec` or an array like it, None, or nested tuples,
    lists and dicts of those. A size of None may differ from call to call. `fn` gets copies.
    """
    if not active():
        return fn(*args, **kwargs)
    name, expected = lowerings.name_of(fn), structures.map_nested(_expected, result_spec)
    return call_host(name, fn, args, kwargs, expected, is_explicit=True, may_keep=False)


def host(function: Callable[_Parameters, _Result], /) -> Callable[_Parameters, _Result]:
    """Keep a function in Python: compiled code calls it, in order, each time it gets there.

    Its changes to its arguments are kept. Its result has the type that its source shows, or else
    is a Python object that compiled code passes on.
    """

    @functools.wraps(function)
    def hosted(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Any:
        if not active():
            return function(*args, **kwargs)
        return call_in_python(function, args, kwargs)

    return hosted
