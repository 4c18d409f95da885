"""Text that is made only where it is needed, so that it costs nothing until it is printed."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import operator
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.control.regions import for_each_option
from numfuse.frontend.decisions import Topic
from numfuse.frontend.host import effects
from numfuse.frontend.host.callbacks import call_host, itself
from numfuse.frontend.host.effects import Effect
from numfuse.frontend.trace import current
from numfuse.frontend.values import structures
from numfuse.frontend.values.convert import require, traced
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.mixed import Mixed
from numfuse.frontend.values.reconstruction import Rebuild, Run
from numfuse.frontend.values.specialisation import concrete
from numfuse.frontend.values.texts import Among, Described, kind_of_text
from numfuse.frontend.values.tracers import Choice, Opaque, Traced, TracedArray, TracedScalar
from numfuse.ir.graph import Region, Value
from numfuse.ops import build

_FEW_TEXTS, _MANY_TEXTS = 8, 1024
_LOOKUP = re.compile(r"%\(|\{[^{}]*\[")  # A format's field that reads a mapping.
_PICKY = re.compile(r"%[^%]*[diuc]|c(}|$)")  # A format that may reject some values of a type.


def _may_change(args: tuple[Any, ...]) -> bool:
    """Whether their text could differ later, or making it could be seen."""
    objects = (leaf for leaf in structures.nested(args) if type(leaf) is Opaque)
    has_object = any(not isinstance(leaf.example, str) for leaf in objects)
    return has_object or (current().decisions.may_break and not effects.are_inert(args))


class Deferred(Opaque, Described):
    """The result of a call without effects, on its arguments as they were when it was reached."""

    is_certain = True

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], example: Any) -> None:
        decisions = current().decisions
        is_open = _may_change(tuple(args))
        if (is_open or decisions[Topic.SETS_PRINT_OPTIONS]) and not decisions.strict:
            effect = Effect.PURE if effects.are_inert(tuple(args)) else None
            text = call_host("formatting", function, args, {}, example, effect=effect)
            function, args = itself, [text]
        self.deconstructor = Deconstructor()
        self.arguments = self.deconstructor.of(tuple(args))
        self.function = function
        self._made: dict[Region, Value] = {}
        super().__init__(None, example)  # type: ignore[arg-type]

    def concrete(self, use: str) -> Any:
        arrays = [concrete(value, use, self) for value in self.deconstructor.values]
        return self.function(*self.arguments(Run(arrays)))

    @property
    def value(self) -> Value:
        if (scope := self.trace.scope) not in self._made:
            with self.trace.exceptions.suspended():
                self._made[scope] = call_host(
                    "formatting", itself, (self,), {}, self.example, effect=Effect.PURE
                ).value
        return self._made[scope]

    def deconstruct(self, deconstructor: Deconstructor) -> Rebuild:
        self.check_live()
        operands = list(map(deconstructor.operand, self.deconstructor.values))
        function, arguments = self.function, self.arguments
        return lambda run: function(*arguments(Run([operand(run) for operand in operands])))


class Picked(Deferred):
    """`texts[tag]`: see `frontend.python.tabulation`."""

    def __init__(self, texts: Sequence[str], tag: Value) -> None:
        super().__init__(operator.getitem, (tuple(texts), TracedScalar(tag, is_python=True)), "")
        self.texts, self.tag, self.pieces = texts, tag, [Among(texts, tag)]


class Concatenation(Deferred):
    """`left + right`, for texts that branches have chosen.

    After `if bad: message += "..."`, `message` is a choice of two texts, and after ten such lines
    it would be a choice of 1,024. So past a few the addition waits until the text is needed,
    and each further line adds just one option.
    """

    stays_apart = True

    def __init__(self, *parts: Any) -> None:
        super().__init__(operator.add, parts, "")
        self.parts, self.texts = parts, math.prod(map(_count_texts, parts))
        # It needs nothing newer than its parts, so it outlives the branch that it is made in.
        self.birth = max(part.birth for part in parts if type(part) is not str)
        self.trace.most_texts = max(self.trace.most_texts, self.texts)

    def deconstruct(self, deconstructor: Deconstructor) -> Rebuild:
        self.check_live()
        parts = deconstructor.of(self.parts)
        return lambda run: "".join(parts(run))


def _count_texts(item: Any) -> int:
    """How many texts `item` may be, or 0 if it may be anything else."""
    if type(item) is Choice:
        counts = list(map(_count_texts, item.options))
        return sum(counts) if all(counts) else 0
    return item.texts if type(item) is Concatenation else int(type(item) is str)


def concatenated(function: Any, args: Sequence[Any]) -> Concatenation | None:
    """The result of this call, if it adds texts that are too many to follow apart."""
    trace = current()
    if function is operator.add or function is operator.iadd:
        most = _MANY_TEXTS if trace.decisions[Topic.LISTS_TEXTS] else _FEW_TEXTS
        if math.prod(map(_count_texts, args)) > most:
            return Concatenation(*args)
    elif Concatenation in map(type, args) and trace.most_texts <= _MANY_TEXTS:
        trace.decisions.require(Topic.LISTS_TEXTS)  # Then this use needs no host call.
    return None


def _sample(item: Any, chosen: Any = None, number: float = 1) -> Any:
    """Something that every format treats as it does `item`. Raises LookupError if none is known.

    The scalar that is `chosen` becomes `number`, and text stands for any text.
    """
    if type(item) in (tuple, list):
        return type(item)(_sample(part, chosen, number) for part in item)
    if type(item) is dict:
        return {key: _sample(value, chosen, number) for key, value in item.items()}
    if isinstance(item, Mixed):
        return 1  # Each of its types is tried in turn, so here it must not fail.
    if isinstance(item, TracedScalar):
        return item.python_type(number if item is chosen else 1)
    if chosen is not None and isinstance(item, Opaque) and type(item.example) is str:
        return "a"
    if isinstance(item, TracedArray) and all(type(size) is int for size in item.dims):
        shape = [min(size, 2) for size in item.shape]
        return np.full(shape, number if item is chosen else 1, item.dtype)
    if type(item) in (str, int, float, bool, type(None)):
        return item
    raise LookupError


def _awkward_values(scalar: Traced) -> Iterator[tuple[float, Callable[[], Value]]]:
    """Each kind of value that some format rejects: an example, and what makes the test for none."""
    value = scalar.value
    if scalar.dtype.kind == "f":  # As `%d` does.
        yield math.nan, lambda: build.apply("equal", value, value)
        yield math.inf, lambda: build.apply("invert", build.apply("isinf", value))
    elif scalar.dtype.kind in "iu":  # As `%c` does.
        if scalar.dtype.kind == "i":
            yield -1, lambda: build.apply("greater_equal", value, 0)
        if np.iinfo(scalar.dtype).max > sys.maxunicode:
            yield sys.maxunicode + 1, lambda: build.apply("less_equal", value, sys.maxunicode)


def _check_values(function: Callable[..., Any], args: tuple[Any, ...], form: Any) -> None:
    """Raise here what making the text would raise later, as for `"%d" % nan`.

    The format is tried on samples, so that one which takes any number costs nothing.
    """

    def fault(scalar: Traced, number: float) -> Exception | None:
        try:
            function(*_sample(args, scalar, number))
        except Exception as error:
            return error
        return None

    scalars = [one for one in structures.nested(args) if isinstance(one, Traced) and not one.dims]
    texts = (leaf for leaf in (form, *structures.nested(args)) if isinstance(leaf, str))
    if not scalars or not any(map(_PICKY.search, texts)) or fault(scalars[0], 1):
        return
    for scalar in scalars:
        for number, holds in _awkward_values(scalar):
            if error := fault(scalar, number):
                require(holds(), type(error), str(error))


def _has_defaultdict(item: Any) -> bool:
    if isinstance(item, structures.Standin):
        return item.python_type is collections.defaultdict
    if isinstance(item, collections.defaultdict):
        return True
    is_nested = isinstance(item, tuple | list | dict)
    return is_nested and any(map(_has_defaultdict, structures.split(item)[1]))


def of_pieces(text: Deferred, pieces: Sequence[Any]) -> Deferred:
    """Note that `text` is `str` of each of these in a row, so that compiled code can make it."""
    if all(kind_of_text(one) is str or _is_signed_integer(one) for one in pieces):
        nested = (one.pieces or () if isinstance(one, Deferred) else [one] for one in pieces)
        text.pieces = [piece for own in nested for piece in own]
    return text


def _is_signed_integer(item: Any) -> bool:
    is_traced = isinstance(item, TracedScalar) and item.dtype.kind == "i"
    return is_traced or (type(item) is int and abs(item) < 2**63)


def formatted(function: Callable[..., Any], args: Sequence[Any], form: Any = None) -> Deferred:
    """Text. Inside `try`, a format that does not suit a number's type has to fail here."""
    if isinstance(form, str) and _LOOKUP.search(form) and _has_defaultdict(tuple(args)):
        if current().decisions.may_break:
            raise effects.graph_break("formatting", function, args)
        # It may add a key, and a host call notices that.
        function, args = (
            itself,
            [call_host("formatting", function, args, {}, "", effect=Effect.PURE)],
        )

    def check(old: Any = None, new: Any = None) -> None:
        given = tuple(args)
        if old is not None:
            given = structures.map_nested(lambda one: traced(new) if one is old else one, given)
        if current().exceptions.handlers:
            with contextlib.suppress(LookupError):
                function(*_sample(given))
        _check_values(function, given, form)

    mixed = [leaf for leaf in structures.nested(tuple(args)) if isinstance(leaf, Mixed)]
    for number in mixed:
        for_each_option(number, functools.partial(check, number))
    if not mixed:
        check()
    return Deferred(function, args, "")
