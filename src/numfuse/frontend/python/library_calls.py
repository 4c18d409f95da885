"""Calls of library functions that have no lowering: run them now, or leave them to the host.

Only what is known to be pure runs while capturing.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, MappingView
from typing import Any

import numpy as np

from numfuse.frontend.boundary.signature import is_static
from numfuse.frontend.boundary.unsourced import MUTATING_METHODS
from numfuse.frontend.containers.deferred_text import Deferred, formatted
from numfuse.frontend.host import effects
from numfuse.frontend.host.callbacks import call_host
from numfuse.frontend.python import examples
from numfuse.frontend.python.objects import BoundMethod
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import copies, lowerings, representations, structures
from numfuse.frontend.values.convert import adopt
from numfuse.frontend.values.lowerings import DECLINED, RULES, Unlowered
from numfuse.frontend.values.structures import Standin
from numfuse.frontend.values.tracers import (
    BINARY_OPERATORS,
    NOTHING,
    Opaque,
    Traced,
    TracedScalar,
    Tracer,
)

_TEXT = (str, repr, format, ascii)
_INSERTERS = ("insort_left", "insort_right")
_KEEPERS = ("setitem", "setattr", "heappush", "heapreplace", "heappushpop", "put", *_INSERTERS)
_IN_PLACE = tuple(f"i{name}" for name in BINARY_OPERATORS)
_EXHAUSTING = ("extend", "update", "join", "writelines")
_SELECTORS = ("choice", "choices", "sample", "nsmallest", "nlargest")  # They return items.
_MAX_HEAPS = [f"heap{name}_max" for name in ("ify", "push", "pop", "replace", "pushpop")]
_CHANGERS = ("shuffle", *_INSERTERS, *_MAX_HEAPS)  # Of the list that comes first.


class _Binary(Deferred):
    """`bin(number)`, which is mostly a way to count its bits."""

    def __init__(self, number: Any) -> None:
        super().__init__(bin, [number], "0b1")
        self.number = number


def _is_plain(item: Any) -> bool:
    return structures.is_container(item) and not isinstance(item, Standin)


def call_retaining(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A host call whose result may hold what is inside its arguments."""
    for item in (getattr(function, "__self__", None), *args):
        if _is_plain(item):
            copies.hold(structures.split(item)[1], None)
    return call_host(lowerings.name_of(function), function, args, kwargs)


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
    # These would exhaust an iterator anyway, and a list can be handed to the host.
    if is_pure or (isinstance(function, BoundMethod) and function.name in _EXHAUSTING):
        args = tuple(
            current().call(list, item) if isinstance(item, Iterator) else item for item in args
        )
    if is_pure and all(map(is_constant, structures.nested((function, args, kwargs)))):
        with np.errstate(all="ignore"):
            result = function(*args, **kwargs)
        leaves = structures.nested(result)
        if all(is_constant(leaf) or isinstance(leaf, np.ndarray | Iterator) for leaf in leaves):
            try:
                return adopt(result)
            except Unlowered:
                pass
    if makes_text(function):
        if current().decisions.may_break and not effects.reaches_nothing((args, kwargs)):
            raise effects.graph_break(lowerings.name_of(function), function, args)
        form = getattr(function, "__self__", None)
        return formatted(functools.partial(_apply, function), (args, kwargs), form)
    if function is bin and isinstance(args[0], TracedScalar):
        return _Binary(current().call(operator.index, *args))
    if function is id:
        raise lowerings.unsupported("`id`", "compare with `is`")
    return call_host_learning(function, args, kwargs)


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
        cls = receiver.python_type if isinstance(receiver, Traced) else type(receiver.example)
        name = f"{cls.__name__}.{function.name}"
    elif isinstance(function, Opaque):
        example = function.example
        name = "a Python callable" if example is NOTHING else lowerings.name_of(example)
    _mind_copies(function, name, args)
    lesson = examples.learn(function, args, kwargs)
    is_listed = examples.has_known_effects(function) and effects.reaches_nothing((args, kwargs))
    is_listed &= not any(leaf is NOTHING for leaf in structures.nested(lesson.expected))
    if isinstance(function, BoundMethod):
        function, args = _call_method, (function.receiver, function.name, *args)
    result = call_host(
        name, function, args, kwargs, lesson.expected, lesson.written, is_listed=is_listed
    )
    RULES.note_host_result(result)
    return lesson.adjust(result)


def _mind_copies(function: Any, name: str, args: tuple[Any, ...]) -> None:
    """Before a host call that is known to keep its arguments, or to change one."""
    own_name = function.name if isinstance(function, BoundMethod) else name.rpartition(".")[2]
    if own_name in _CHANGERS and args and structures.is_container(args[0]):
        need = refuse(f"`{name}` changes this list in Python", "use an array")
        raise representations.to_host(args[0], need)
    target = function.receiver if isinstance(function, BoundMethod) else next(iter(args), None)
    # Functions such as `operator.add` and `np.sort` share a name with such a method.
    methods = MUTATING_METHODS if isinstance(function, BoundMethod) else ()
    if isinstance(target, Opaque) and own_name in (*methods, *_KEEPERS):
        copies.hold(args, None)
    if isinstance(function, Opaque):  # It may be a method that changes its object.
        copies.hold(args if function.attribute in MUTATING_METHODS else (), None)
        copies.before_hosted_change(function, may_be_array=False)
    elif own_name in (*methods, *_KEEPERS, *_IN_PLACE, "delitem"):
        copies.before_hosted_change(target, may_be_array=True)
    if own_name in _SELECTORS:
        copies.hold([structures.split(item)[1] for item in args if _is_plain(item)], None)


def _call_method(receiver: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(receiver, name)(*args, **kwargs)


def _advance(iterator: Iterator[Any]) -> tuple[bool, Any]:
    item = next(iterator, NOTHING)
    return item is not NOTHING, item


def host_next(iterator: Opaque) -> tuple[Any, Any]:
    """Whether a run-time iterator has another item, and that item."""
    found: tuple[Any, Any] = call_host("next", _advance, (iterator,), {}, (True, NOTHING))
    return found
