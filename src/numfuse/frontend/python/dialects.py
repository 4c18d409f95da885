"""Python source that another compiler gives a meaning of its own, as Numba does.

While a *dialect* is in force, it is asked to make each call and apply each operator in that source.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from numfuse.frontend.origins import is_in_polyfill

Dialect = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_dialect: ContextVar[Dialect | None] = ContextVar("dialect", default=None)


def in_force() -> Dialect | None:
    dialect = _dialect.get()
    return None if dialect is None or is_in_polyfill() else dialect


@contextlib.contextmanager
def using(dialect: Dialect | None) -> Iterator[None]:
    token = _dialect.set(dialect)
    try:
        yield
    finally:
        _dialect.reset(token)
