"""Recipes that build a Python value at run time from the arrays that compiled code hands over."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, MappingView, Sequence
from dataclasses import dataclass, field
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from numfuse.ir.graph import Value
from numfuse.ir.types import Array
from numfuse.ops import build
from numfuse.tracing import containers
from numfuse.tracing.origins import is_users
from numfuse.tracing.trace import current, refuse
from numfuse.tracing.tracers import UNBOUND, Choice, Opaque, TracedArray, TracedScalar


@dataclass
class Run:
    """One use of a template."""

    arrays: Sequence[Array]
    inputs: Sequence[Any] = ()
    built: dict[int, Any] = field(default_factory=dict)  # So that one object is built once.


Recipe = Callable[[Run], Any]


class Template:
    """`of` reads traced values as they are now, and appends them to `values`."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self._recipes: dict[int, tuple[Any, Recipe]] = {}

    def operand(self, value: Value) -> Callable[[Run], Array]:
        position = len(self.values)
        self.values.append(value)
        return lambda run: run.arrays[position]

    def of(self, item: Any) -> Recipe:
        if id(item) in self._recipes:
            return self._recipes[id(item)][1]
        key = len(self._recipes)
        make: list[Recipe] = []

        def once(run: Run) -> Any:
            if key not in run.built:
                run.built[key] = make[0](run)
            return run.built[key]

        self._recipes[id(item)] = (item, once)
        make.append(self._recipe(item, key))
        return once

    def _recipe(self, item: Any, key: int) -> Recipe:
        if isinstance(item, TracedScalar):
            scalar = self.operand(item.value)
            return (
                (lambda run: scalar(run).item()) if item.is_python else lambda run: scalar(run)[()]
            )
        if isinstance(item, TracedArray):
            return self.array(item)
        if isinstance(item, Choice):
            return self._choice(item)
        if isinstance(item, containers.Standin | Opaque):
            recipe: Recipe = item.recipe(self)
            return recipe
        if containers.is_container(item):
            return self.container(item, key)
        return self.other(item)

    def boxed(self, value: Value) -> Recipe:
        boxed = self.operand(value)
        return lambda run: boxed(run).item()

    def _choice(self, item: Choice) -> Recipe:
        item.check_live()
        tag, options = self.operand(item.tag), list(map(self.of, item.options))
        return lambda run: options[int(tag(run))](run)

    def array(self, item: TracedArray) -> Recipe:
        """An array with these contents and this memory order, which shares with nothing."""
        stored = self.operand(build.transpose(item.value, item.order))
        axes = tuple(map(int, np.argsort(item.order)))
        if axes == tuple(range(item.ndim)):
            return lambda run: self.own(stored(run))
        return lambda run: self.own(stored(run)).transpose(axes)

    @staticmethod
    def own(array: Array) -> Array:
        return array.copy()

    def container(self, item: Any, key: int) -> Recipe:
        layout, values = containers.split(item)
        parts, setting = list(map(self.of, values)), self.of(layout.setting)
        if not containers.is_fillable(layout.cls):
            return lambda run: containers.join(layout, [bound(part(run)) for part in parts])

        def rebuild(run: Run) -> Any:
            made = dataclasses.replace(layout, setting=setting(run))
            run.built[key] = containers.blank(made)  # Its parts may refer back to it.
            return fill_bound(run.built[key], layout, [part(run) for part in parts])

        return rebuild

    def other(self, item: Any) -> Recipe:
        if (value := current().original(item)) is not None:
            return self.boxed(value)
        if isinstance(item, BaseException):
            return self._exception(item)
        if isinstance(item, functools.partial):
            parts = self.of((item.func, item.args, item.keywords))
            return lambda run: _partial(*parts(run))
        if isinstance(item, MethodType):
            parts = self.of((item.__func__, item.__self__))
            return lambda run: MethodType(*parts(run))
        if isinstance(item, BuiltinMethodType) and containers.is_container(item.__self__):
            owner, name = self.of(item.__self__), item.__name__
            return lambda run: getattr(owner(run), name)
        if isinstance(item, FunctionType) and (plain := current().plain_function(item)):
            make, state = plain
            parts = self.of(state)
            return lambda run: make(*parts(run))
        if not isinstance(item, type | ModuleType) and current().birth(item) >= 0:
            return self._made_while_capturing(item)
        return lambda run: item

    def _made_while_capturing(self, item: Any) -> Recipe:
        if isinstance(item, MappingView):
            view = operator.methodcaller(type(item).__name__.removeprefix("dict_"))
            mapping = self.of(dict(item.mapping))  # type: ignore[attr-defined]
            return lambda run: view(mapping(run))
        raise refuse(
            f"a `{type(item).__name__}` that is made here cannot leave the compiled function",
            "convert it to a list, or make it outside the function",
        )

    def _exception(self, error: BaseException) -> Recipe:
        cls = type(error)
        parts = self.of((error.args, dict(vars(error)), error.__cause__))

        def rebuild(run: Run) -> BaseException:
            args, attributes, cause = parts(run)
            # A user's constructor has already run, and may take other arguments than it keeps.
            made = cls.__new__(cls, *args) if is_users(cls) else cls(*args)
            vars(made).update(attributes)
            if cause is not None:
                made.__cause__ = cause
            return made

        return rebuild


def _partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)


def bound(item: Any) -> Any:
    if item is UNBOUND:
        raise UnboundLocalError("a variable is used before any value is assigned to it")
    return item


def fill_bound(item: Any, layout: containers.Layout, values: list[Any]) -> Any:
    """As `containers.fill`, leaving out the attributes that this run never set."""
    if any(value is UNBOUND for value in values):
        count = len(values) - len(layout.attributes)
        pairs = zip(layout.attributes, values[count:], strict=True)
        kept = {name: value for name, value in pairs if value is not UNBOUND}
        layout = containers.Layout(layout.cls, layout.items, tuple(kept), layout.setting)
        values = [*map(bound, values[:count]), *kept.values()]
    return containers.fill(item, layout, values)
