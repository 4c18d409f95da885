"""Calls of library functions that have no lowering: run them now, or leave them to the host.

Only what is known to be pure runs while capturing.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, MappingView
from typing import Any

import numpy as np

from numfuse.frontend.boundary.signature import is_static
from numfuse.frontend.containers.deferred_text import Deferred, formatted, of_pieces
from numfuse.frontend.host import effects
from numfuse.frontend.host.callbacks import call_host
from numfuse.frontend.host.calling import call_method
from numfuse.frontend.python import examples
from numfuse.frontend.python.objects import BoundMethod
from numfuse.frontend.silence import silenced
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import lowerings, structures
from numfuse.frontend.values.convert import adopt
from numfuse.frontend.values.lowerings import DECLINED, RULES, Unlowered
from numfuse.frontend.values.tracers import (
    NOTHING,
    Opaque,
    TracedScalar,
    Tracer,
)

_TEXT = (str, repr, format, ascii)


class _Binary(Deferred):
    """`bin(number)`, which is mostly a way to count its bits."""

    def __init__(self, number: Any) -> None:
        super().__init__(bin, [number], "0b1")
        self.number = number


def is_constant(item: Any) -> bool:
    if isinstance(item, set | MappingView):
        items: Any = item
        return all(map(is_constant, structures.nested(list(items))))
    return is_static(item) and not isinstance(item, Tracer)


def makes_text(function: Any) -> bool:
    is_method = isinstance(getattr(function, "__self__", None), str)
    return function in _TEXT or (is_method and function.__name__ in ("format", "join"))


def call_unlowered(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_pure = examples.is_pure(function)
    if is_pure:  # It would exhaust an iterator anyway, and a list can be handed to the host.
        args = tuple(
            current().call(list, item) if isinstance(item, Iterator) else item for item in args
        )
    if is_pure and all(map(is_constant, structures.nested((function, args, kwargs)))):
        if (result := _folded(function, args, kwargs)) is not DECLINED:
            return result
    if makes_text(function):
        form = getattr(function, "__self__", None)
        text = formatted(functools.partial(_apply, function), (args, kwargs), form)
        return of_pieces(text, args) if function is str and len(args) == 1 and not kwargs else text
    if function is bin and isinstance(args[0], TracedScalar):
        return _Binary(current().call(operator.index, *args))
    if function is id:
        raise lowerings.unsupported("`id`", "compare with `is`")
    return call_host_learning(function, args, kwargs)


def _folded(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a pure call on constants, unless making it now would be seen."""
    leaves = list(structures.nested((args, kwargs)))
    if effects.may_read_clock(function, leaves) or not all(map(_calls_nothing, leaves)):
        return DECLINED
    with np.errstate(all="ignore"), silenced() as warned, silenced(RuntimeWarning):
        result = function(*args, **kwargs)
    if warned and current().decisions.may_break:
        raise effects.graph_break(lowerings.name_of(function), function, args)
    leaves = list(structures.nested(result))
    if all(is_constant(leaf) or isinstance(leaf, np.ndarray | Iterator) for leaf in leaves):
        with contextlib.suppress(Unlowered):
            return adopt(result)
    return DECLINED


def _calls_nothing(item: Any) -> bool:
    return not callable(item) or isinstance(item, type) or effects.is_pure(item)


def _apply(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def call_host_learning(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A host call, whose result is as well typed as can be learned without an effect."""
    name = lowerings.name_of(function)
    if isinstance(function, BoundMethod):
        receiver = function.receiver
        if isinstance(receiver, _Binary) and function.name == "count" and args == ("1",):
            return receiver.number.bit_count()
        if (result := RULES.call_method(function, args, kwargs)) is not DECLINED:
            return result
        name = f"{effects.class_of(receiver).__name__}.{function.name}"
    elif isinstance(function, Opaque):
        example = function.example
        name = "a Python callable" if example is NOTHING else lowerings.name_of(example)
    entry = examples.entry_of(function)
    if entry and entry.writes_first and args:
        _require_in_place(name, args[0])
    lesson = examples.learn(function, entry, args, kwargs)
    is_listed = entry is not None and effects.are_inert((args, kwargs))
    if current().decisions.may_break and not (is_listed and lesson.is_certain):
        given = (function.receiver,) if isinstance(function, BoundMethod) else args
        raise effects.graph_break(name, function, given)
    if isinstance(function, BoundMethod):
        function, args = call_method, (function.receiver, function.name, *args)
    effect = entry.effect if entry and is_listed else None
    result = call_host(name, function, args, kwargs, lesson.expected, lesson.written, effect)
    RULES.note_host_result(result)
    return lesson.adjust(result)


def _require_in_place(name: str, target: Any) -> None:
    """A host call gets a copy of a container, and can change only an array or its own object."""
    if structures.is_container(target) and structures.is_mutable(type(target)):
        raise refuse(f"`{name}` changes this container in Python", "use an array")
    if isinstance(target, Opaque) and target.holds_copies:
        message = f"`{name}` changes a Python object that may hold a copy of an array or a list"
        raise refuse(message, "make a new one instead")


def _advance(iterator: Iterator[Any]) -> tuple[bool, Any]:
    item = next(iterator, NOTHING)
    return item is not NOTHING, item


def host_next(iterator: Opaque) -> tuple[Any, Any]:
    """Whether a run-time iterator has another item, and that item."""
    found: tuple[Any, Any] = call_host("next", _advance, (iterator,), {}, (True, NOTHING))
    return found
