"""The built-in functions that look at types, attributes and iterables rather than at numbers."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import MethodWrapperType
from typing import Any

import numpy as np

from numfuse.capture import iteration, objects, operators
from numfuse.capture.operators import DECLINED as DECLINED
from numfuse.ops import build
from numfuse.tracing import containers, dispatch, regions
from numfuse.tracing.convert import has_tracers, python_scalar, truth
from numfuse.tracing.slots import require_local
from numfuse.tracing.templates import Deferred
from numfuse.tracing.trace import current, refuse
from numfuse.tracing.tracers import NOTHING, Choice, Opaque, Traced, TracedArray, Tracer, python_int


def type_of(item: Any) -> Any:
    if isinstance(item, Traced):
        return item.python_type
    if isinstance(item, Opaque):
        is_certain = item.birth < 0 or isinstance(item, Deferred)
        return type(item.example) if is_certain else DECLINED
    return range if isinstance(item, iteration.Range) else type(item)


def _type(*args: Any) -> Any:
    return type_of(*args) if len(args) == 1 else current().born(type(*args))


def _isinstance(item: Any, classes: Any) -> Any:
    if not isinstance(item, Tracer | iteration.Range):
        return isinstance(item, classes)
    cls = type_of(item)
    return cls if cls is DECLINED else issubclass(cls, classes)


def _getattr(owner: Any, name: str, *default: Any) -> Any:
    if not default:
        return objects.get_attribute(owner, name)
    if isinstance(owner, Opaque):
        return DECLINED
    return regions.branch(
        truth(_hasattr(owner, name)), lambda: objects.get_attribute(owner, name), lambda: default[0]
    )


def _hasattr(owner: Any, name: str) -> Any:
    if isinstance(owner, Traced | Opaque):
        return hasattr(owner.python_type, name) if isinstance(owner, Traced) else DECLINED
    own = containers.attributes(owner).get(name) if containers.is_container(owner) else None
    if isinstance(own, Choice) and not hasattr(type(owner), name):
        return regions.for_each_option(own, lambda held: True, lambda: False)
    try:
        objects.get_attribute(owner, name)
    except AttributeError:
        return False
    return True


def _len(item: Any) -> Any:
    if isinstance(item, iteration.Range):
        return python_int(iteration.indexed(item).count)
    if method := objects.special(item, "__len__"):
        return current().call(method)
    return DECLINED if isinstance(item, Tracer) else len(item)


def _iter(item: Any, *sentinel: Any) -> Any:
    if sentinel or isinstance(item, Opaque):
        return DECLINED
    if isinstance(item, Traced) and not isinstance(item, TracedArray):
        raise TypeError(f"'{item.python_type.__name__}' object is not iterable")
    if isinstance(item, Iterator):
        require_local(item)
    elif iteration.is_indexed(item):
        return iteration.Cursor(iteration.indexed(item))
    elif method := objects.special(item, "__iter__"):
        item = current().call(method)
    if objects.special(item, "__next__"):
        return iter(functools.partial(_next, item, NOTHING), NOTHING)
    return iter(item)


def _next(iterator: Any, *default: Any) -> Any:
    if isinstance(iterator, Opaque):
        return DECLINED
    if not objects.special(iterator, "__next__"):
        require_local(iterator)
        return next(iterator, *default)
    try:
        return objects.call_special(iterator, "__next__")
    except StopIteration:
        if default:
            return default[0]
        raise


def _extreme(name: str, *args: Any, key: Any = None, **default: Any) -> Any:
    """As Python's `min` and `max`, which keep the earlier item unless a later one beats it."""
    call, beats = current().call, operator.lt if name == "min" else operator.gt
    if any(isinstance(item, Opaque) for item in args):
        return DECLINED
    if len(args) == 1 and isinstance(args[0], TracedArray) and args[0].ndim == 1 and not key:
        if not default:
            # A NaN beats nothing, and nothing beats it.
            (values,) = args
            best = call(np.fmin.reduce if name == "min" else np.fmax.reduce, values)
            return regions.branch(truth(values[0] != values[0]), lambda: values[0], lambda: best)
    items = list(iteration.unrolled(args[0])) if len(args) == 1 else args
    if not items:
        return {"min": min, "max": max}[name](items, **default)
    pairs = [(call(key, item) if key else item, item) for item in items]
    best = pairs[0]
    for pair in pairs[1:]:
        wins = call(beats, pair[0], best[0])
        sides = (pair, best) if key else (pair[0], best[0])
        if isinstance(wins, bool | np.bool_):
            best = pair if wins else best
        else:
            chosen = _chosen(name, wins, *sides)
            best = chosen if key else (chosen, chosen)
    return best[1]


def _chosen(name: str, wins: Any, challenger: Any, holder: Any) -> Any:
    if all(type_of(item) is int for item in (challenger, holder)):
        # As a dimension, so that range analysis sees `min(i + 1, n) <= n`.
        a, b = (item if isinstance(item, int) else item.value for item in (challenger, holder))
        return python_scalar(build.apply("minimum" if name == "min" else "maximum", a, b))
    return regions.branch(truth(wins), lambda: challenger, lambda: holder)


def _sum(items: Any, /, start: Any = 0) -> Any:
    call = current().call
    if isinstance(items, Opaque):
        return DECLINED
    if isinstance(items, TracedArray) and items.ndim and items.dims[0] != 0:
        # Python adds the items in their own dtype, where `np.sum` would widen small integers.
        dtype = call(np.result_type, start, items)
        total = call(np.add.reduce, items, axis=0, dtype=dtype)
        return call(operator.add, start, total)
    listed = list(iteration.unrolled(items))
    if not has_tracers((listed, start)) and all(isinstance(item, int | float) for item in listed):
        return sum(listed, start)
    return functools.reduce(functools.partial(call, operator.add), listed, start)


def _quantifier(is_all: bool, items: Any) -> Any:
    if isinstance(items, Opaque):
        return DECLINED
    if isinstance(items, TracedArray) and items.ndim == 1:
        return python_scalar(truth(current().call(np.all if is_all else np.any, items)))
    if isinstance(items, list | tuple):
        return python_scalar((build.all_of if is_all else build.any_of)(*map(truth, items)))
    # A generator stops at the first decisive item. Each later one runs only if none was.
    source, decided = iter(iteration.unrolled(items)), build.constant(False)

    def test_next() -> Any:
        if (item := next(source, NOTHING)) is NOTHING:
            exhausted.append(True)
            return False
        return operators.negation(item) if is_all else current().call(bool, item)

    exhausted: list[bool] = []
    while not exhausted and not build.known(decided):
        before = len(current().scope.nodes)
        found = truth(test_next())
        if build.known(decided) is None and any(n.effect for n in current().scope.nodes[before:]):
            raise refuse(
                "this generator can fail or call Python, and may have to stop early at run time",
                "use a `for` loop with `break`, or `np.any` or `np.all` of an array",
            )
        decided = build.any_of(decided, found)
    result = python_scalar(decided)
    return operators.negation(result) if is_all else result


def _map(function: Any, *iterables: Iterable[Any]) -> Any:
    if any(isinstance(item, Opaque) for item in iterables):
        return DECLINED
    return map(functools.partial(current().call, function), *map(iteration.unrolled, iterables))


def _copy(function: Callable[[Any], Any], item: Any) -> Any:
    return DECLINED if isinstance(item, Opaque) else function(item)


def _replace(item: Any, /, **changes: Any) -> Any:
    kept = {
        field.name: getattr(item, field.name) for field in dataclasses.fields(item) if field.init
    }
    return current().call(type(item), **{**kept, **changes})


def _refusing(name: str) -> Callable[..., Any]:
    def refusal(*args: Any, **kwargs: Any) -> Any:
        raise dispatch.unsupported(f"`{name}`", "name the variables directly")

    return refusal


def _unless_opaque(builder: Callable[..., Any]) -> Callable[..., Any]:
    def handler(*args: Any, **kwargs: Any) -> Any:
        if builder is iteration.make_range:
            args = tuple(
                current().call(operator.index, a) if isinstance(a, Opaque) else a for a in args
            )
        return DECLINED if any(isinstance(a, Opaque) for a in args) else builder(*args, **kwargs)

    return handler


_HANDLERS: dict[Any, Callable[..., Any]] = {
    **operators.HANDLERS,
    **{function: _unless_opaque(builder) for function, builder in iteration.BUILDERS.items()},
    **{function: _refusing(function.__name__) for function in (eval, exec, locals, globals)},
    type: _type,
    isinstance: _isinstance,
    getattr: _getattr,
    hasattr: _hasattr,
    setattr: objects.set_attribute,
    delattr: objects.set_attribute,
    object.__setattr__: objects.store_attribute,
    vars: lambda *item: vars(*item) if item else _refusing("vars()")(),
    callable: lambda item: DECLINED if isinstance(item, Opaque) else callable(item),
    len: _len,
    iter: _iter,
    next: _next,
    min: functools.partial(_extreme, "min"),
    max: functools.partial(_extreme, "max"),
    sum: _sum,
    all: functools.partial(_quantifier, True),
    any: functools.partial(_quantifier, False),
    map: _map,
    copy.copy: functools.partial(_copy, copy.copy),
    copy.deepcopy: functools.partial(_copy, copy.deepcopy),
    dataclasses.replace: _replace,
}
# How many leading arguments a function looks into. The others it only stores.
_INSPECTED: dict[Any, int] = {setattr: 2, object.__setattr__: 2, operator.setitem: 2}


def handler(function: Any) -> Callable[..., Any] | None:
    if type(function) is MethodWrapperType and function.__name__ == "__setattr__":
        return functools.partial(objects.store_attribute, function.__self__)
    return _HANDLERS.get(function) if isinstance(function, Hashable) else None


def inspected_arguments(function: Any) -> int | None:
    return _INSPECTED.get(function) if isinstance(function, Hashable) else None
