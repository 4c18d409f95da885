"""The tables through which `numfuse.libraries` tells the front end how to capture their functions.

A *lowering* builds a function out of primitives, and is used once an argument is traced:

    @implements(np.square)
    def _square(x):
        return x * x

A *handler* sees every call of its function, whatever the arguments, and may return `DECLINED`.
`zip` has one, since a loop over it must stay a loop. `RULES` has the few that serve whole classes
of calls.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any, TypeVar

import numpy as np

from numfuse.frontend.trace import refuse
from numfuse.frontend.values import byte_order
from numfuse.frontend.values.structures import nested
from numfuse.frontend.values.tracers import Marker, Traced
from numfuse.ir.types import is_bfloat16

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Cached = type(functools.cache(len))
_NAMED = (np.ufunc, FunctionType, BuiltinFunctionType, type, _Cached)
_Rule = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # Takes a function and its arguments.
DECLINED = Marker("declined")  # From a handler: this call is for the lowerings or the host.


class Unlowered(Exception):
    """A lowering has none for these arguments, and has changed nothing: call the host instead."""


@dataclass(frozen=True)
class Lowering:
    name: str
    function: Callable[..., Any]
    # Used even when no argument is traced, so that a large new array is no constant.
    creates: bool = False
    is_taught: bool = False  # By the user, so the function itself may have any effect.
    reads_receiver: bool = False  # Whether its first operand may be a readable opaque object.

    @functools.cached_property
    def _keywords(self) -> frozenset[str] | None:
        parameters = inspect.signature(self.function).parameters.values()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return None
        return frozenset(parameter.name for parameter in parameters)

    @functools.cached_property
    def _module(self) -> str:
        function = inspect.unwrap(self.function)
        return str(getattr(function, "func", function).__module__)

    def require_keywords(self, kwargs: Iterable[str]) -> None:
        for keyword in kwargs:
            if self._keywords is not None and keyword not in self._keywords:
                raise unsupported(f"`{self.name}` with `{keyword}=`")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.require_keywords(kwargs)
        if self._module in WITHOUT_BFLOAT16:
            if any(map(_is_of_bfloat16, nested((args, tuple(kwargs.values()))))):
                raise Unlowered
        if byte_order.matters(args, kwargs):
            if byte_order.lacks_lowering(self.name, kwargs):
                raise Unlowered
            return byte_order.call(self.name, self.function, args, kwargs)
        return self.function(*args, **kwargs)


def _is_of_bfloat16(item: Any) -> bool:
    """Whether this is an array or a scalar of bfloat16, or its dtype, type or name."""
    if isinstance(item, type | str):
        return bool(getattr(item, "__name__", item) == "bfloat16")
    dtype = item.dtype if isinstance(item, Traced | np.ndarray | np.generic) else item
    return isinstance(dtype, np.dtype) and is_bfloat16(dtype)


class Rules:
    """What no one function is the key of. The module that has a rule sets it."""

    # For the functions that only arrange their arguments: see `libraries.stdlib.structural`.
    is_structural: Callable[[Any], bool]
    only_stores: Callable[[Any, tuple[Any, ...]], bool]
    call_structural: _Rule
    call_mixed: _Rule  # One call for all the types of its mixed numbers, or DECLINED.
    call_on_text: _Rule  # An operator or a method of run-time text, or DECLINED.
    call_method: _Rule  # A method of an opaque object, without the host, or DECLINED.
    call_planar: _Rule  # A call that takes or makes an array of `planes`, or DECLINED.
    note_host_result: Callable[[Any], None]


RULES = Rules()
HANDLERS: dict[Any, Callable[..., Any]] = {}
FUNCTIONS: dict[Hashable, Lowering] = {}
# By `__name__`, then by module and the path within it.
OPTIONAL: dict[str, dict[tuple[str, str], Lowering]] = {}
# By module, what lowers each of its ufuncs that has no entry above. It takes the ufunc first.
UFUNCS: dict[str, Callable[..., Any]] = {}
# By a class's module and name, what lowers a call of an instance. It takes that first.
CALLABLES: dict[tuple[str, str], Callable[..., Any]] = {}
METHODS: dict[str, Lowering] = {}  # Of arrays and scalars. Each takes the receiver first.
ATTRIBUTES: dict[str, Callable[[Any], Any]] = {}
SETTERS: dict[str, Callable[[Any, Any], None]] = {}
WITHOUT_BFLOAT16: set[str] = set()  # Modules whose lowerings leave it to the host.
EXTENDERS: set[str] = set()  # The modules outside numfuse that have added to these tables.
revision = 0  # How many functions users have taught. Code from an earlier revision is stale.


def unsupported(what: str, hint: str = "leave it out, or use `nf.host_call`") -> Exception:
    return refuse(f"{what} is not supported", hint)


def name_of(function: Any) -> str:
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    if not isinstance(name, str):
        return type(function).__qualname__
    module = getattr(function, "__module__", None)
    return f"{module.lstrip('_')}.{name}" if module not in (None, "builtins") else name


def lookup(function: Any) -> Lowering | None:
    with contextlib.suppress(TypeError):  # It is not hashable.
        if found := FUNCTIONS.get(function):
            return found
    if lower := CALLABLES.get((type(function).__module__, type(function).__name__)):
        return Lowering(name_of(function), functools.partial(lower, function), True, True)
    is_scipy_fft = type(function).__module__ == "uarray"
    is_cython = type(function).__name__ in ("cython_function_or_method", "fused_cython_function")
    is_named = is_scipy_fft or is_cython or isinstance(function, _NAMED)
    name = getattr(function, "__name__", "") if is_named else ""
    for place, lowering in OPTIONAL.get(name, {}).items():
        if imported(*place) is function:
            return lowering
    if isinstance(function, np.ufunc):
        for module, lower in UFUNCS.items():
            if imported(module, name) is function:
                return Lowering(f"{module}.{name}", functools.partial(lower, function))
    return None


def imported(module: str, path: str) -> Any:
    """What a module has at a dotted path. None if it lacks that, or has not been imported."""
    found = sys.modules.get(module)
    for name in path.split("."):
        found = None if found is None else getattr(found, name, None)
    return found


def _note_extender() -> None:
    if not (module := str(sys._getframe(2).f_globals.get("__name__"))).startswith("numfuse."):
        EXTENDERS.add(module)


def implements(*functions: Any, creates: bool = False) -> Callable[[_Function], _Function]:
    """Register the decorated function as the lowering of these library functions."""
    _note_extender()

    def register(lowering: _Function) -> _Function:
        for function in functions:
            FUNCTIONS[function] = Lowering(name_of(function), lowering, creates)
        return lowering

    return register


def teach(function: Any, lowering: Callable[..., Any]) -> None:
    """As `implements`, at a time when functions may have been compiled already."""
    global revision
    FUNCTIONS[function] = Lowering(name_of(function), lowering, creates=True, is_taught=True)
    revision += 1


def implements_once_imported(
    module: str, *paths: str, creates: bool = False, reads_receiver: bool = False
) -> Callable[[_Function], _Function]:
    """As `implements`, for a module that only the user's code should import.

    A path names a function, a class, or a method such as `PPoly.__call__`. It must end in the
    `__name__` of what it names, so an alias needs no path of its own. A method needs `creates`,
    since what is traced may all be inside its receiver.
    """
    _note_extender()

    def register(lowering: _Function) -> _Function:
        for path in paths:
            places = OPTIONAL.setdefault(path.rpartition(".")[2], {})
            places[module, path] = Lowering(
                f"{module}.{path}",
                lowering,
                creates or reads_receiver,
                reads_receiver=reads_receiver,
            )
        return lowering

    return register


def method(*names: str) -> Callable[[_Function], _Function]:
    _note_extender()

    def register(lowering: _Function) -> _Function:
        for name in names:
            METHODS[name] = Lowering(f"ndarray.{name}", lowering)
        return lowering

    return register


def attribute(name: str) -> Callable[[_Function], _Function]:
    _note_extender()

    def register(getter: _Function) -> _Function:
        ATTRIBUTES[name] = getter
        return getter

    return register
