"""Generators, which can run in two ways.

Whoever wants all the items has them pushed: the generator runs as a function that calls back for
each, so its loops stay loops. Only `next` needs a real generator, whose loops Python runs.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any

from numfuse.frontend.control import regions
from numfuse.frontend.control.exceptions import stray_stop
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values.slots import require_local


class Producer:
    """Something that is best gone through by a `for` statement: `iter` of it is a generator."""

    @property
    def can_push(self) -> bool:
        return True


class Pushable(Producer):
    """`pushing(*args, sink)` calls `sink` with each item, until that returns true."""

    def __init__(
        self, pushing: Callable[..., None], pulling: Callable[..., Any], *args: Any
    ) -> None:
        self._pushing, self._pulling, self._args = pushing, pulling, args
        self._site = regions.site_here(pushing.__code__.co_firstlineno)
        self._real: Generator[Any, Any, Any] | None = None
        self._is_spent = False
        current().born(self)

    @property
    def can_push(self) -> bool:
        return not (self._real or self._is_spent or regions.static_need(self._site))

    def push(self, sink: Callable[[Any], Any]) -> None:
        require_local(self)
        self._is_spent = True

        def suspend(item: Any) -> Any:
            producer.is_suspended = True
            try:
                return sink(item)
            except StopIteration as error:
                producer.foreign = error
                raise
            finally:
                producer.is_suspended = False

        with current().exceptions.producing() as producer:
            try:
                self._pushing(*self._args, suspend)
            except StopIteration as error:
                if error is producer.foreign:
                    raise
                raise stray_stop(error) from None

    def _pulled(self) -> Generator[Any, Any, Any]:
        if self._is_spent:
            need = refuse("this generator has been used by a loop already", "make a new one")
            raise current().decisions.make_static(self._site, need)
        require_local(self)
        self._real = self._real or self._pulling(*self._args)
        return self._real

    def __iter__(self) -> Pushable:
        return self

    def __next__(self) -> Any:
        with current().exceptions.producing():
            return next(self._pulled())

    def send(self, item: Any) -> Any:
        return self._pulled().send(item)

    def throw(self, error: BaseException) -> Any:
        return self._pulled().throw(error)

    def close(self) -> None:
        self._pulled().close()


def can_push(item: object) -> bool:
    return isinstance(item, Producer) and item.can_push
