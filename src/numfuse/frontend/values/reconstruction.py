"""Recipes build a Python value at run time, from the arrays that compiled code hands over.

Any function of a `Run` is one. The common ones are data, so that native code can follow them too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numfuse.frontend.values import structures
from numfuse.frontend.values.tracers import UNBOUND
from numfuse.ir.types import Array


@dataclass
class Run:
    """One use of a template."""

    arrays: Sequence[Array]
    inputs: Sequence[Any] = ()
    built: dict[int, Any] = field(default_factory=dict)  # So that one object is built once.


Rebuild = Callable[[Run], Any]


@dataclass(eq=False)
class Operand:
    position: int

    def __call__(self, run: Run) -> Array:
        return run.arrays[self.position]


@dataclass(eq=False)
class Input:
    position: int

    def __call__(self, run: Run) -> Any:
        return run.inputs[self.position]


@dataclass(eq=False)
class Constant:
    item: Any

    def __call__(self, run: Run) -> Any:
        return self.item


@dataclass(eq=False)
class Applied:
    function: Callable[..., Any]
    parts: Sequence[Rebuild]

    def __call__(self, run: Run) -> Any:
        return self.function(*[part(run) for part in self.parts])


@dataclass(eq=False)
class Shared:
    """An object that is built once in a run, however often it appears. `rebuild` is set later."""

    key: int
    rebuild: Rebuild = field(init=False)

    def __call__(self, run: Run) -> Any:
        if self.key not in run.built:
            run.built[self.key] = self.rebuild(run)
        return run.built[self.key]


@dataclass(eq=False)
class Later:
    """Stands for a recipe that is set once more is known."""

    rebuild: Rebuild = field(init=False)

    def __call__(self, run: Run) -> Any:
        return self.rebuild(run)


@dataclass(eq=False)
class Container:
    key: int
    layout: structures.Layout
    parts: Sequence[Rebuild]
    setting: Rebuild

    def __call__(self, run: Run) -> Any:
        layout = self.layout
        if not structures.is_fillable(layout.cls):
            return structures.join(layout, [bound(part(run)) for part in self.parts])
        made = dataclasses.replace(layout, setting=self.setting(run))
        run.built[self.key] = structures.blank(made)  # Its parts may refer back to it.
        return fill_bound(run.built[self.key], layout, [part(run) for part in self.parts])


def bound(item: Any) -> Any:
    if item is UNBOUND:
        raise UnboundLocalError("a variable is used before any value is assigned to it")
    return item


def fill_bound(item: Any, layout: structures.Layout, values: list[Any]) -> Any:
    """As `containers.fill`, leaving out the attributes that this run never set."""
    if any(value is UNBOUND for value in values):
        count = len(values) - len(layout.attributes)
        pairs = zip(layout.attributes, values[count:], strict=True)
        kept = {name: value for name, value in pairs if value is not UNBOUND}
        layout = structures.Layout(layout.cls, layout.items, tuple(kept), layout.setting)
        values = [*map(bound, values[:count]), *kept.values()]
    return structures.fill(item, layout, values)
