"""`numba.typed.List` and `Dict` of numbers and their tuples, made and used inside a function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from numfuse.frontend import visits
from numfuse.frontend.polyfills import typed
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.libraries.numba.types import context, converted, dtype_for, numba, type_of
from numfuse.libraries.numpy.user_ufuncs import MADE_AT_RUN_TIME


def _refuse() -> Any:
    raise refuse("this use of Numba's typed container is not supported", "use a list or a dict")


def _require_numbers(kind: Any) -> None:
    for part in kind if isinstance(kind, numba("types.BaseTuple")) else [kind]:
        dtype_for(part)


def _converter(declared: Any) -> Callable[[Any], Any]:
    """With no declared type, Numba takes that of the first item, so all must have the same."""
    met = set()

    def convert(item: Any) -> Any:
        with contextlib.suppress(Unlowered):
            met.add(own := type_of(item))
            _require_numbers(kind := own if declared is None else declared)
            conversion = context().can_convert(own, kind)
            is_safe = conversion is not None and conversion.name != "unsafe"  # Else Numba warns.
            if is_safe and (declared is not None or len(met) == 1):
                return converted(item, kind, is_boxed=True)
        return _refuse()

    return convert


def _made(make: Callable[..., Any], key: Any, item: Any) -> Any:
    if numba("config.DISABLE_JIT"):  # They are then Python's own.
        raise Unlowered
    for kind in filter(lambda kind: kind is not None, (key, item)):
        _require_numbers(kind)
    visits.object_to(MADE_AT_RUN_TIME)
    cls = numba("typed.List" if make is typed.new_list else "typed.Dict")
    return current().call(make, cls, _refuse, _converter(item), _converter(key))


def new_list(*args: Any, **keywords: Any) -> Any:
    if args or keywords:
        raise Unlowered
    return _made(typed.new_list, numba("intp"), None)


def new_dict(*args: Any, **keywords: Any) -> Any:
    if args or keywords:
        raise Unlowered
    return _made(typed.new_dict, None, None)


def empty_list(cls: type, item_type: Any, allocated: Any = 0) -> Any:
    if cls is not numba("typed.List") or type(allocated) is not int or allocated < 0:
        raise Unlowered
    return _made(typed.new_list, numba("intp"), item_type)


def empty(cls: type, key_type: Any, value_type: Any, n_keys: Any = 0) -> Any:
    if cls is not numba("typed.Dict") or type(n_keys) is not int or n_keys < 0:
        raise Unlowered
    return _made(typed.new_dict, key_type, value_type)
