"""Teaching numfuse a function that it cannot compile itself."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

from numfuse.frontend.boundary.signature import Wrapper
from numfuse.frontend.trace import current
from numfuse.frontend.values import lowerings

_Function = TypeVar("_Function", bound=Callable[..., Any])
_REPLACING = contextvars.ContextVar[tuple[Any, ...]]("replacing", default=())


class _Replacement:
    """A lowering that captures the user's equivalent of a function."""

    def __init__(self, function: Callable[..., Any], equivalent: Callable[..., Any]) -> None:
        self.equivalent = lowerings.Lowering(lowerings.name_of(function), equivalent)
        earlier = lowerings.lookup(function)
        if earlier and isinstance(earlier.function, _Replacement):
            earlier = earlier.function.built_in
        self.built_in: lowerings.Lowering | None = earlier

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self in _REPLACING.get():  # The equivalent hands some of its cases to the original.
            if self.built_in is None:
                raise lowerings.Unlowered
            return self.built_in(*args, **kwargs)
        self.equivalent.require_keywords(kwargs)
        token = _REPLACING.set((*_REPLACING.get(), self))
        try:
            return current().call(self.equivalent.function, *args, **kwargs)
        finally:
            _REPLACING.reset(token)


def implements(function: Callable[..., Any], /) -> Callable[[_Function], _Function]:
    """Compile the decorated NumPy function wherever compiled code calls `function`.

    `grad` and `vmap` see the replacement too. A keyword that it lacks is refused by name.
    Outside compiled code nothing changes. Functions that were compiled earlier compile again.
    """
    if not callable(function):
        raise TypeError(f"implements needs a function, not {type(function).__name__}")
    if isinstance(function, Wrapper):
        raise TypeError("a function that numfuse has compiled or transformed cannot be replaced")

    def register(equivalent: _Function) -> _Function:
        if equivalent is function:
            raise ValueError("a function cannot replace itself")
        lowerings.teach(function, _Replacement(function, equivalent))
        return equivalent

    return register
