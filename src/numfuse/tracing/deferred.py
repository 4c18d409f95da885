"""Text that is made only where it is needed, so that it costs nothing until it is printed."""

from __future__ import annotations

import collections
import contextlib
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.ir.graph import Region, Value
from numfuse.tracing import containers
from numfuse.tracing.concrete import concrete
from numfuse.tracing.host import call_host, itself
from numfuse.tracing.recipes import Recipe, Run
from numfuse.tracing.templates import Template
from numfuse.tracing.trace import current
from numfuse.tracing.tracers import Opaque, TracedArray, TracedScalar

_LOOKUP = re.compile(r"%\(|\{[^{}]*\[")  # A format's field that reads a mapping.


def _may_change(item: Any) -> bool:
    return type(item) is Opaque and not isinstance(item.example, str)


class Deferred(Opaque):
    """The result of a call without effects, on its arguments as they were when it was reached."""

    is_certain = True

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], example: Any) -> None:
        plan = current().plan
        is_urgent = plan.sets_print_options or any(map(_may_change, containers.nested(tuple(args))))
        if is_urgent and not plan.strict:
            function, args = itself, [call_host("formatting", function, args, {}, example)]
        self.template = Template()
        self.arguments = self.template.of(tuple(args))
        self.function = function
        self._made: dict[Region, Value] = {}
        super().__init__(None, example)  # type: ignore[arg-type]

    def concrete(self, use: str) -> Any:
        arrays = [concrete(value, use, self) for value in self.template.values]
        return self.function(*self.arguments(Run(arrays)))

    @property
    def value(self) -> Value:
        if (scope := self.trace.scope) not in self._made:
            with self.trace.attempts.suspended():
                self._made[scope] = call_host("formatting", itself, (self,), {}, self.example).value
        return self._made[scope]

    def recipe(self, template: Template) -> Recipe:
        self.check_live()
        operands = list(map(template.operand, self.template.values))
        function, arguments = self.function, self.arguments
        return lambda run: function(*arguments(Run([operand(run) for operand in operands])))


class Picked(Deferred):
    """`texts[tag]`: see `capture.tabulation`."""

    def __init__(self, texts: Sequence[str], tag: Value) -> None:
        super().__init__(operator.getitem, (tuple(texts), TracedScalar(tag, is_python=True)), "")
        self.texts, self.tag = texts, tag


def _sample(item: Any) -> Any:
    """Something that every format treats as it does `item`. Raises LookupError if none is known."""
    if type(item) in (tuple, list):
        return type(item)(map(_sample, item))
    if type(item) is dict:
        return {key: _sample(value) for key, value in item.items()}
    if isinstance(item, TracedScalar):
        return item.python_type(1)
    if isinstance(item, TracedArray) and all(type(size) is int for size in item.dims):
        return np.ones([min(size, 2) for size in item.shape], item.dtype)
    if type(item) in (str, int, float, bool, type(None)):
        return item
    raise LookupError


def _has_defaultdict(item: Any) -> bool:
    if isinstance(item, containers.Standin):
        return item.python_type is collections.defaultdict
    if isinstance(item, collections.defaultdict):
        return True
    is_nested = isinstance(item, tuple | list | dict)
    return is_nested and any(map(_has_defaultdict, containers.split(item)[1]))


def formatted(function: Callable[..., Any], args: Sequence[Any], form: Any = None) -> Deferred:
    """Text. Inside `try`, a format that does not suit a number's type has to fail here."""
    if isinstance(form, str) and _LOOKUP.search(form) and _has_defaultdict(tuple(args)):
        # It may add a key, and a host call notices that.
        function, args = itself, [call_host("formatting", function, args, {}, "")]
    if current().attempts.handlers:
        with contextlib.suppress(LookupError):
            function(*_sample(tuple(args)))
    return Deferred(function, args, "")
