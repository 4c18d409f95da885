"""What `functools.cache` makes of a function, where compiled code itself applies it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from numfuse.frontend.trace import refuse
from numfuse.frontend.values.structures import Standin


class Memoised(Standin):
    python_type = type(functools.cache(len))

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.results: dict[Any, Any] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            self.leave_to_python()
        # CPython keeps a lone int apart from the other numbers that equal it.
        key = (int(type(args[0]) is int), *args) if len(args) == 1 else args
        if key in self.results:
            return self.results[key]
        result = self.results[key] = self.function(*args)
        return result

    def cache_clear(self) -> None:
        self.results.clear()

    def leave_to_python(self, *args: Any) -> NoReturn:
        raise refuse(
            "a cached function can only be cleared, and called with positional arguments",
            "keep its results in a dict",
        )

    def __getattr__(self, name: str) -> Any:
        if name in dir(_EXAMPLE):
            self.leave_to_python()
        raise AttributeError(f"this object has no attribute '{name}'")

    def deconstruct(self, deconstructor: Any) -> NoReturn:
        self.leave_to_python()

    as_array = __get__ = __repr__ = leave_to_python


_EXAMPLE = functools.cache(len)
