"""Operators on everything that is not numeric: the user's objects, containers and strings."""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
from collections.abc import MappingView, Sequence
from types import GeneratorType
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend import placement
from numfuse.frontend.containers import iteration
from numfuse.frontend.containers.deferred_text import Deferred, formatted, of_pieces
from numfuse.frontend.control import regions
from numfuse.frontend.control.generators import Pushable, can_push
from numfuse.frontend.polyfills import loops
from numfuse.frontend.python import identity, objects
from numfuse.frontend.rewrite.functions import is_generated
from numfuse.frontend.trace import SHORT_LOOP, current, refuse
from numfuse.frontend.values import chosen_views, copies, representations, structures
from numfuse.frontend.values.convert import (
    as_index,
    has_tracers,
    is_number,
    python_scalar,
    require,
    truth,
)
from numfuse.frontend.values.lowerings import DECLINED, HANDLERS
from numfuse.frontend.values.planes import Planar
from numfuse.frontend.values.slots import before_change
from numfuse.frontend.values.specialisation import (
    are_cheap_keys,
    is_cheap,
    is_only_an_index,
    is_steady,
)
from numfuse.frontend.values.storage import Cell, allocation_of, refuse_if
from numfuse.frontend.values.texts import Text
from numfuse.frontend.values.tracers import (
    BINARY_OPERATORS,
    COMPARISONS,
    Opaque,
    Traced,
    TracedArray,
    TracedScalar,
    Tracer,
    python_int,
)
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX
from numfuse.ops import build

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_UNARY = (operator.neg, operator.pos, operator.invert, operator.index)
_MOST_CASES = 64  # For a run-time index into a list of things that are not all numbers.


def type_of(item: Any) -> Any:
    if isinstance(item, Traced | Text | structures.Standin):
        return item.python_type
    if isinstance(item, Opaque):
        return type(item.example) if item.is_certain else DECLINED
    return GeneratorType if isinstance(item, Pushable) else type(item)


def _is_structure(item: object) -> bool:
    return structures.is_container(item) or isinstance(item, MappingView | frozenset)


def _overloaded(candidates: Sequence[tuple[Any, str, Any]]) -> Any:
    """The first answer of the user's methods among these."""
    for owner, name, other in candidates:
        if not _is_generated(owner, name) and (method := objects.special(owner, name)):
            if (result := current().call(method, other)) is not NotImplemented:
                return result
        elif objects.class_of(other) is objects.class_of(owner) and _is_generated(owner, name):
            compare = getattr(operator, name)
            return current().call(compare, _compared_fields(owner), _compared_fields(other))
        elif name == "__ne__" and getattr(objects.class_of(owner), name) is object.__ne__:
            if (same := _overloaded([(owner, "__eq__", other)])) is not DECLINED:
                return negation(same)
    return DECLINED


def _is_generated(owner: Any, name: str) -> bool:
    """Whether `dataclasses` wrote this comparison, which has no source."""
    return name.strip("_") in COMPARISONS and is_generated(
        objects.declared(objects.class_of(owner), name)
    )


def _compared_fields(owner: Any) -> tuple[Any, ...]:
    # A subclass's own fields count only if it made its own comparisons.
    maker = next(cls for cls in objects.class_of(owner).__mro__ if "__eq__" in vars(cls))
    names = [field.name for field in dataclasses.fields(maker) if field.compare]
    return tuple(objects.get_attribute(owner, name) for name in names)


def _binary(name: str, in_place: bool, left: Any, right: Any) -> Any:
    function = getattr(operator, f"__{'i' * in_place}{name}__")
    if objects.has_methods(type(left)) or objects.has_methods(type(right)):
        mirrored = f"__{_MIRRORED.get(name, f'r{name}')}__"
        candidates = [(left, f"__{name}__", right), (right, mirrored, left)]
        if type(right) is not type(left) and isinstance(right, type(left)):
            candidates.reverse()
        # NumPy's own operators come first, unless the other class has opted out of them.
        defers = (
            hasattr(right, "__array_priority__") or getattr(right, "__array_ufunc__", 0) is None
        )
        if not isinstance(left, TracedArray) or defers:
            if in_place:
                candidates.insert(0, (left, f"__i{name}__", right))
            if (result := _overloaded(candidates)) is not DECLINED:
                return result
    if type(left) is str and type(right) in (tuple, list) and name in ("eq", "ne"):
        return name == "ne"
    if isinstance(left, Deferred | str):
        is_text = name == "mod" or (name == "add" and isinstance(right, Deferred | str))
        is_deferred = is_text and has_tracers((left, right))
        if not is_deferred:
            return DECLINED
        text = formatted(function, (left, right), left)
        return of_pieces(text, (left, right)) if name == "add" else text
    if in_place and name == "add" and type(left) is list and iteration.is_long(right):
        return _on_containers(name, function, left, right, in_place)
    if isinstance(left, Opaque) or isinstance(right, Opaque):
        if in_place and structures.is_container(left) and structures.is_mutable(type(left)):
            raise _run_time_only()
        return DECLINED
    if _is_structure(left) and not isinstance(right, Traced):
        return _on_containers(name, function, left, right, in_place)
    sequence, other = (left, right) if _is_structure(left) else (right, left)
    if name == "mul" and type(sequence) is list and isinstance(other, TracedScalar):
        other = current().call(operator.index, other) if other.dtype.kind in "iu" else other
    if _is_structure(sequence) and (not isinstance(other, Traced) or other.is_python):
        if isinstance(other, Traced) and name != "mul":
            other = other.python_type(1)  # Its value cannot matter: it is a TypeError, or unequal.
        elif isinstance(other, Traced) and not in_place and not is_steady(other.value):
            return current().call(type(sequence), current().call(loops.repeated, sequence, other))
        elif isinstance(other, Traced):
            other = other.concrete("the number of repeats")
        if in_place and sequence is left:
            before_change(left)
        return function(*((sequence, other) if sequence is left else (other, sequence)))
    if isinstance(left, list) and in_place and name == "add":
        return _on_containers(name, function, left, right, in_place)
    return DECLINED


def _matches(left: Any, right: Any) -> Value:
    """Equality as a container tests it, where an object always matches itself."""
    if left is right:
        return build.constant(True)
    is_equal = truth(current().call(operator.eq, left, right))
    return build.any_of(is_equal, identity.is_one_nan(left, right))


def _on_containers(name: str, function: Any, left: Any, right: Any, in_place: bool) -> Any:
    is_sequence = type(left) is type(right) and isinstance(left, tuple | list)
    if name in ("eq", "ne") and is_sequence and has_tracers((left, right)):
        pairs = zip(left, right, strict=False)
        tests = [_matches(a, b) for a, b in pairs]
        same = python_scalar(build.all_of(build.constant(len(left) == len(right)), *tests))
        return same if name == "eq" else negation(same)
    if name in COMPARISONS and is_sequence and has_tracers((left, right)):
        return current().call(loops.precedes, left, right, function)
    if in_place and name == "add" and type(left) in representations.SEQUENCES:
        return current().call(loops.extend, left, left.copy() if right is left else right)
    if in_place and structures.is_mutable(type(left)):
        before_change(left)
    with representations.else_last_form(left):
        return function(left, right)


def _run_time_only() -> CaptureError:
    return refuse(
        "this changes a container by something that exists only at run time",
        "make the container inside the function, or use an array",
    )


def _unary(name: str, operand: Any, *others: Any) -> Any:
    method = objects.special(operand, f"__{name}__")
    return current().call(method, *others) if method else DECLINED


def as_bool(item: Any = False) -> Any:
    if isinstance(item, Tracer):
        return DECLINED
    if isinstance(item, iteration.Range):
        return python_scalar(build.at_most(1, iteration.indexed(item).count))
    for name in ("__bool__", "__len__"):
        if method := objects.special(item, name):
            return current().call(bool, current().call(method))
    return bool(item)


def negation(item: Any) -> Any:
    held = current().call(bool, item)
    return not held if isinstance(held, bool) else python_scalar(build.apply("invert", truth(held)))


def is_same(left: Any, right: Any) -> Any:
    if left is not right and isinstance(left, Planar) and type(left) is type(right):
        if left.is_scalar or is_same(left.planes[0], right.planes[0]) is not False:
            raise refuse("`is` cannot tell these two apart here", "compare a flag instead")
    for one, other in ((left, right), (right, left)):
        if isinstance(one, structures.Reference) and not isinstance(other, Opaque):
            return one is other or one.is_same(other)
    if left is not right:
        copies.require_identities(left, right)
    if isinstance(left, Opaque) or isinstance(right, Opaque):
        other = right if isinstance(left, Opaque) else left
        opaque = left if isinstance(left, Opaque) else right
        return left is right if opaque.is_certain and (other is None or left is right) else DECLINED
    for one, other in ((left, right), (right, left)):
        is_bool = isinstance(one, TracedScalar) and one.python_type in (bool, np.bool_)
        if is_bool and one is not other and type_of(other) is one.python_type:
            return current().call(bool, one == other)
    identity.require_unequal_texts(left, right)
    for compare in (identity.of_numbers, identity.of_inputs):
        if (is_one := compare(left, right)) is not None:
            return python_scalar(is_one)
    if left is not right and type(left) is type(right) and _may_be_linked(left):
        if isinstance(left, TracedArray) and (is_one := chosen_views.is_same(left, right)):
            return python_scalar(is_one)
        doubts = []
        one, other = (
            item.cell if isinstance(item, TracedArray) else allocation_of(item)
            for item in (left, right)
        )
        for link in one.links:
            if link.other is other and link.exact and isinstance(one, Cell):
                orders = (left.order, right.order) if left.ndim == right.ndim else ()
                if any(left.is_whole(order) and right.is_whole(order) for order in orders):
                    if not (left.is_view or right.is_view):
                        return python_scalar(link.flag)
                    doubts.append(link.flag)
            elif link.other is other:
                doubts.append(link.flag)
        message = "`is` cannot tell these two apart here"
        refuse_if(build.any_of(*doubts), message, "compare a flag instead")
    return left is right


def _may_be_linked(item: object) -> bool:
    return isinstance(item, TracedArray) or id(item) in current().allocations


def contains(container: Any, item: Any) -> Any:
    call = current().call
    if method := objects.special(container, "__contains__"):
        return call(bool, call(method, item))
    if isinstance(container, Tracer) or isinstance(item, Opaque):
        return DECLINED
    is_range = isinstance(container, range | iteration.Range)
    if is_range and has_tracers((container, item)):
        numbers = call(np.arange, container.start, container.stop, container.step)
        return call(operator.contains, numbers, item)
    is_searched = has_tracers(item) and type(container) is not str
    if can_push(container) or (is_searched and iteration.is_indexed(container)):
        return call(loops.contains, container, item)
    if isinstance(item, TracedScalar) and (members := _many_numbers(container)):
        return call(loops.contains, members, item)
    is_listed = isinstance(
        container, tuple | list | set | frozenset | dict | collections.deque | MappingView
    )
    if is_listed and (
        has_tracers(item) or (not isinstance(container, dict) and has_tracers(list(container)))
    ):
        return python_scalar(build.any_of(*(_matches(item, held) for held in container)))
    with representations.else_last_form(container):
        return item in container


def _many_numbers(container: Any) -> tuple[Any, ...] | None:
    """The keys of a large set or dict, if a loop over an array could search them."""
    if type(container) not in (set, frozenset, dict) or len(container) <= SHORT_LOOP:
        return None
    members = tuple(container)
    are_plain = all(type(key) in (int, float) and key == key for key in members)
    return members if are_plain and iteration.is_indexed(members) else None


def concrete_key(key: Any) -> Any:
    if not has_tracers(key):
        return key
    use = "a key or an index"
    return structures.map_nested(
        lambda part: part.concrete(use) if isinstance(part, Tracer | Planar) else part, key
    )


def get_item(owner: Any, key: Any) -> Any:
    if isinstance(owner, Tracer):
        return DECLINED
    if owner is None:  # As one option of a link.
        raise TypeError("'NoneType' object is not subscriptable")
    if isinstance(owner, iteration.ArrayCursor):
        return owner[key]
    if method := objects.special(owner, "__getitem__"):
        return current().call(method, key)
    if isinstance(owner, iteration.Range):
        owner = range(*concrete_key((owner.start, owner.stop, owner.step)))
    if isinstance(owner, tuple | list | str | collections.deque) and isinstance(key, TracedScalar):
        if (found := _item_at_run_time(owner, key)) is not DECLINED:
            return found
    if type(owner) is dict and isinstance(key, TracedScalar) and not is_cheap(key.value):
        if len(owner) <= _MOST_CASES and all(map(is_number, owner)):
            return _value_at_run_time(owner, key)
    if isinstance(key, Opaque) and isinstance(owner, list | tuple) and type_of(key) is not slice:
        return get_item(owner, current().call(operator.index, key))
    if not (_is_structure(owner) or isinstance(owner, type | str | bytes | range)):
        return DECLINED
    if isinstance(owner, list) and isinstance(key, slice) and not _is_cheap(key, may_refuse=False):
        _make_dynamic(owner, owner)
    if type(key) is slice and not has_tracers(key) and iteration.is_large_input(owner, False):
        if type(owner[0]) is not list and len(owner[key]) > SHORT_LOOP // 2:
            _make_dynamic(owner, ())  # Or its many texts would be compiled in.
    if isinstance(owner, collections.defaultdict):  # Reading it may change it.
        key = key_for(owner, key)
        if key not in owner and owner.default_factory:
            set_item(owner, key, placement.call_placing(owner.default_factory))
        return owner[key]
    if representations.may_be_table(owner) and not _is_cheap(key, heeds_size=False):
        if all(map(is_number, structures.nested(owner))):
            raise representations.to_last_form(owner, _run_time_only())
    if not _is_cheap(key, heeds_size=False) and not current().decisions.strict:
        if structures.is_container(owner):  # Python picks from a copy.
            copies.hold(structures.split(owner)[1], None)
        return DECLINED
    return owner[concrete_key(key)]


def _is_cheap(
    key: Any, heeds_size: bool = True, may_refuse: bool = True, is_joint: bool = False
) -> bool:
    """Whether Python should have this key now, even if only to refuse to unroll a loop."""
    values: list[Value] = []
    for part in structures.nested(key):
        if isinstance(part, Traced | Deferred):
            values += part.deconstructor.values if isinstance(part, Deferred) else [part.value]
        elif isinstance(part, Tracer | Planar | structures.Reference):
            return False
    if may_refuse:
        values = [value for value in values if not is_only_an_index(value)]
    if is_joint:
        return are_cheap_keys(values, heeds_size)
    return all(is_cheap(value, heeds_size) for value in values)


def _make_dynamic(owner: Any, items: Sequence[Any]) -> None:
    need = refuse("this list is indexed by a run-time value", "use an array")
    representations.to_dynamic(owner, need, items)


def key_for(owner: Any, key: Any) -> Any:
    """A key by which `owner` is about to change. Unless it is known, `owner` becomes a table."""
    if not _is_cheap(key, is_joint=True) and representations.may_be_table(owner):
        raise representations.to_last_form(owner, _run_time_only())
    return concrete_key(key)


def _item_at_run_time(sequence: Sequence[Any], key: TracedScalar) -> Any:
    """A table of numbers is indexed as an array. Other items are chosen by a branch."""
    index, length = as_index(key), len(sequence)
    if isinstance(index, int) or not length:
        return sequence[index if isinstance(index, int) else 0]
    if iteration.is_large_input(sequence, by_index=True):
        _make_dynamic(sequence, ())
    is_text = isinstance(sequence[0], str) and is_cheap(key.value, heeds_size=False)
    if type(sequence) is str and not is_text:
        return iteration.table_item(sequence, python_int(index), is_picked=True)
    if iteration.is_table(sequence) and not is_text:
        return iteration.table_item(sequence, python_int(index))
    if are_cheap_keys([key.value], heeds_size=False):
        return DECLINED
    if length > _MOST_CASES or all(isinstance(item, structures.Reference) for item in sequence):
        _make_dynamic(sequence, sequence)
    if length > _MOST_CASES:
        return DECLINED
    inside = build.all_of(build.at_most(-length, index), build.at_most(index, length - 1))
    require(inside, IndexError, f"{type(sequence).__name__} index out of range")
    cases = [functools.partial(sequence.__getitem__, at) for at in range(length)]
    return regions.switch(build.apply("remainder", build.cast(key.value, INDEX), length), cases)


def _value_at_run_time(mapping: dict[Any, Any], key: TracedScalar) -> Any:
    def among(keys: Sequence[Any]) -> Any:
        if not keys:
            raise KeyError(key)
        return regions.branch(
            truth(key == keys[0]), lambda: mapping[keys[0]], lambda: among(keys[1:])
        )

    return among(list(mapping))


def set_item(owner: Any, key: Any, *value: Any) -> Any:
    """Without a value, delete the item."""
    name = "__setitem__" if value else "__delitem__"
    if isinstance(owner, iteration.ArrayCursor):
        return owner.__setitem__(key, *value)
    if method := objects.special(owner, name):
        return current().call(method, key, *value)
    if owner is None:
        raise TypeError("'NoneType' object does not support item assignment")
    if not structures.is_container(owner):
        return DECLINED
    if structures.is_mutable(type(owner)):
        if type(owner) in representations.SEQUENCES and not _is_cheap(key, may_refuse=False):
            _make_dynamic(owner, [*owner, *value])
        key = key_for(owner, key)
        before_change(owner)
        if value and type(owner) is dict and (partial := current().partial.get(id(owner))):
            partial.before_store(key)
    return getattr(operator, name)(owner, key, *value)


HANDLERS |= {
    operator.getitem: get_item,
    operator.setitem: set_item,
    operator.delitem: set_item,
    operator.contains: contains,
    operator.is_: is_same,
    operator.is_not: lambda left, right: negation(current().call(operator.is_, left, right)),
    operator.not_: negation,
    operator.truth: lambda item: current().call(bool, item),
    bool: as_bool,
}
for _name in (*BINARY_OPERATORS, *COMPARISONS):
    HANDLERS[getattr(operator, f"__{_name}__")] = functools.partial(_binary, _name, False)
for _name in BINARY_OPERATORS:
    HANDLERS[getattr(operator, f"__i{_name}__")] = functools.partial(_binary, _name, True)
for _function in (*_UNARY, abs, round, float, int):
    HANDLERS[_function] = lambda operand=0, *others, _name=_function.__name__, **keywords: (
        DECLINED if keywords else _unary(_name, operand, *others)
    )
