"""Output reconstruction: builds a Python value at run time from the arrays that a graph returns.

`deconstruction.py` takes the traced value apart into the graph's results and a `Rebuild`, which is
any function of a `Run`. With `loss` a traced Python float and `model` an argument,
`return loss, model, "done"` has one result, and is rebuilt by:

    Container(tuple, [Applied(item, [Operand(0)]), Input(1), Constant("done")])

Each object's is wrapped in `Shared`, so that it is built once, however often it appears. The common
kinds are data rather than closures, so that the native dispatcher can follow them too. The
arguments of a host call and the contents of an exception are rebuilt in the same way.
"""

from __future__ import annotations

import collections
import dataclasses
import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numfuse.frontend.values import structures
from numfuse.frontend.values.tracers import UNBOUND
from numfuse.ir.types import Array


@dataclass
class Run:
    """One reconstruction."""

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
class Selected:
    """The option that a run-time number picks. The others are not built."""

    tag: Operand
    options: Sequence[Rebuild]

    def __call__(self, run: Run) -> Any:
        return self.options[int(self.tag(run))](run)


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
    """Stands for a `Rebuild` that is set once more is known."""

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
    """As `structures.fill`, leaving out the attributes that this run never set."""
    if any(value is UNBOUND for value in values):
        count = len(values) - len(layout.attributes)
        pairs = zip(layout.attributes, values[count:], strict=True)
        kept = {name: value for name, value in pairs if value is not UNBOUND}
        layout = structures.Layout(layout.cls, layout.items, tuple(kept), layout.setting)
        values = [*map(bound, values[:count]), *kept.values()]
    return structures.fill(item, layout, values)


def join_each(
    layout: structures.Layout, parts: Sequence[Sequence[Any]], count: int, is_bound: bool
) -> list[Any]:
    """`count` new containers of one layout. Each of `parts` has one value for each container.

    The common kinds are made a part at a time, by loops that run in C.
    """
    cls = layout.cls
    rows = zip(*parts, strict=True) if parts else itertools.repeat((), count)
    if cls is tuple:
        return list(rows)
    if is_bound and not layout.attributes and issubclass(cls, tuple):
        return list(map(tuple.__new__, itertools.repeat(cls), rows))
    if is_bound and cls is list:
        return list(map(list, rows))
    if is_bound and cls is dict:
        made: list[Any] = list(itertools.starmap(dict, itertools.repeat((), count)))
        return _set_each(made, operator.setitem, layout.items, parts)
    if is_bound and _has_ordinary_attributes(layout):
        made = list(map(object.__new__, itertools.repeat(cls, count)))
        is_plain = inspect.getattr_static(cls, "__setattr__") is object.__setattr__
        setter = setattr if is_plain else object.__setattr__
        return _set_each(made, setter, layout.attributes, parts)
    if structures.is_fillable(cls):
        return [fill_bound(structures.blank(layout), layout, list(row)) for row in rows]
    return [structures.join(layout, row) for row in rows]


def _has_ordinary_attributes(layout: structures.Layout) -> bool:
    """Whether setting them only stores them, as it would not if one had a property's name."""
    cls = layout.cls
    if structures.standard_base(cls) is not object or layout.setting is not None:
        return False
    names = set(layout.attributes).difference(structures.slots(cls) or ())
    return not any(
        inspect.isdatadescriptor(vars(base).get(n)) for base in cls.__mro__ for n in names
    )


def _set_each(
    made: list[Any],
    setter: Callable[..., None],
    keys: Sequence[Any],
    parts: Sequence[Sequence[Any]],
) -> list[Any]:
    for key, values in zip(keys, parts, strict=True):
        collections.deque(map(setter, made, itertools.repeat(key), values), maxlen=0)
    return made
