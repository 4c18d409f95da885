"""The operators, functions and methods of run-time text: see `frontend.values.texts`.

Every library call that has a string among its operands is shown to `call_on_text`. If the operands
are constants, Python makes the call as usual. Otherwise each string is taken as its codes, so
`word[::-1] == word` compares two windows on one vector, and `"aeiou".find(letter)` searches a
constant one.
"""

from __future__ import annotations

import collections
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinMethodType, MethodDescriptorType
from typing import Any

import numpy as np

from numfuse.frontend.containers.deferred_text import Deferred, Picked
from numfuse.frontend.containers.iteration import is_large_input
from numfuse.frontend.control import regions
from numfuse.frontend.python.objects import BoundMethod
from numfuse.frontend.python.operators import type_of
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import structures, texts
from numfuse.frontend.values.convert import as_index, python_scalar, require
from numfuse.frontend.values.lowerings import DECLINED, RULES
from numfuse.frontend.values.representations import to_dynamic
from numfuse.frontend.values.slices import from_start, sliced
from numfuse.frontend.values.specialisation import is_cheap
from numfuse.frontend.values.texts import Text, as_text, kind_of_text
from numfuse.frontend.values.tracers import Choice, Opaque, Traced, TracedScalar, Tracer, python_int
from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.libraries.stdlib import text_methods
from numfuse.libraries.stdlib.text_methods import METHODS, is_integer
from numfuse.libraries.stdlib.text_search import first_position, ordering, position_among
from numfuse.ops import build
from numfuse.ops.views import Window

_NEVER_EQUAL = (type(None), bool, int, float, complex, tuple, list, dict, set)
_COLLECTIONS = (tuple, list, set, frozenset, dict, collections.Counter, collections.OrderedDict)
_MAPPINGS = (dict, collections.Counter, collections.OrderedDict)
_ORDERS = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_MOST_OPTIONS = 16  # A larger dict or set of strings is data, and no choice of code.


def _are_alike(*items: Any) -> bool:
    kinds = set(map(kind_of_text, items))
    return len(kinds) == 1 and None not in kinds


def _item(owner: Any, key: Any) -> Any:
    if type(owner) in _MAPPINGS:
        return _looked_up(owner, key, lambda: _missing(owner, key))
    if not kind_of_text(owner):
        return DECLINED
    if type(key) is slice:
        if not all(one is None or is_integer(one) for one in (key.start, key.stop, key.step)):
            return DECLINED
        start, step, size = sliced(key, (text := as_text(owner)).size)
        return text.part(start, size, step)
    if not is_integer(key):
        return DECLINED
    text, index = as_text(owner), as_index(key)
    inside = build.all_of(build.at_most(-text.size, index), build.at_most(index, text.size - 1))
    require(inside, IndexError, f"{'string ' * (text.kind is str)}index out of range")
    return text.item(from_start(index, text.size))


def _missing(mapping: Any, key: Any) -> Any:
    if type(mapping) is collections.Counter:
        return 0
    raise KeyError(key)


def _position(members: Any, key: Any) -> Value | None:
    """Where a run-time text is among constants, or -1."""
    if not (isinstance(key, Tracer) and kind_of_text(key)):
        return None
    keys = list(structures.read_whole(members))
    are_plain = all(one is None or type(one) in (str, bytes, int) for one in keys)
    return position_among(as_text(key), keys) if are_plain else None


def _looked_up(mapping: Any, key: Any, otherwise: Callable[[], Any]) -> Any:
    if (position := _position(mapping, key)) is None:
        return DECLINED
    if not mapping:
        return otherwise()
    values, at = tuple(mapping.values()), dims.maximum(position.dim, 0)
    found = functools.partial(current().call, operator.getitem, values, python_int(at))
    return regions.branch(build.at_most(0, position.dim), found, otherwise)


def _get(mapping: Any, key: Any, default: Any = None, /) -> Any:
    return _looked_up(mapping, key, lambda: default)


def _contains(container: Any, item: Any) -> Any:
    if type(container) in _COLLECTIONS:
        position = _position(container, item)
        return DECLINED if position is None else python_scalar(build.at_most(0, position.dim))
    if not _are_alike(container, item):
        return DECLINED
    text, part = as_text(container), as_text(item)
    if type(container) in texts.KINDS and part.size == 1:
        letters = {container[at : at + 1] for at in range(len(container))}
        if (position := position_among(part, sorted(letters))) is not None:
            return python_scalar(build.at_most(0, position.dim))
    if part.size == 1 and not texts.is_in_loop():
        return python_scalar(
            build.reduce("bitwise_or", build.apply("equal", text.codes, part.at(0)))
        )
    return python_scalar(build.at_most(0, first_position(text, part).dim))


def _equality(is_equal: bool, left: Any, right: Any) -> Any:
    if not (kind_of_text(left) and kind_of_text(right)):
        own, other = (left, right) if kind_of_text(left) else (right, left)
        if other is not None and type_of(own) not in (str, bytes):  # NumPy's may broadcast.
            return DECLINED
        return not is_equal if type_of(other) in _NEVER_EQUAL else DECLINED
    same = texts.are_equal(as_text(left), as_text(right))
    return python_scalar(same if is_equal else build.apply("invert", same))


def _order(name: str, left: Any, right: Any) -> Any:
    if not _are_alike(left, right):
        return DECLINED
    return python_scalar(build.apply(name, *ordering(as_text(left), as_text(right))))


def _add(left: Any, right: Any) -> Any:
    if not _are_alike(left, right):
        return DECLINED
    return texts.concatenated([as_text(left), as_text(right)])


def _repeated(left: Any, right: Any) -> Any:
    item, times = (left, right) if kind_of_text(left) else (right, left)
    if type_of(times) not in (int, bool):
        return DECLINED
    text, count = as_text(item), dims.maximum(as_index(times), 0)
    is_small = build.at_most(count, 2**56 // dims.maximum(text.size, 1))
    require(is_small, MemoryError, "")
    rows = build.view(text.codes, Window.of((count, text.size), [dims.axis(1)]))
    return Text(text.kind, build.reshape(rows, (count * text.size,)))


def _ord(item: Any, /) -> Any:
    text = as_text(item)
    message = "ord() expected a character, but string of length {} found"
    require(texts.is_size(text.size, 1), TypeError, message, text.size)
    return python_scalar(texts.as_int(text.at(0)))


def _chr(number: Any, /) -> Any:
    if not isinstance(number, TracedScalar) or not is_integer(number):
        return DECLINED
    code = as_index(number)
    inside = build.all_of(build.at_most(0, code), build.at_most(code, sys.maxunicode))
    if sys.version_info < (3, 13):
        is_small = build.all_of(build.at_most(-(2**31), code), build.at_most(code, 2**31 - 1))
        require(is_small, OverflowError, "Python int too large to convert to C int")
    require(inside, ValueError, "chr() arg not in range(0x110000)")
    return Text(str, build.cast(build.dim_value(code), texts.CODES[str]))


def _is_same(left: Any, right: Any) -> Any:
    if left is not right and _are_alike(left, right):
        raise refuse("`is` compares two strings", "compare them with `==`")
    return DECLINED


def _attribute(owner: Any, name: Any, *default: Any) -> Any:
    if type(owner) is not Text or type(name) is not str:
        return DECLINED
    if name == "__class__":
        return owner.python_type
    if default and not hasattr(owner.python_type, name):
        return default[0]
    if not callable(getattr(owner.python_type(), name)):
        return getattr(owner.concrete(f"`.{name}`"), name)
    return BoundMethod(owner, name)


def _has_attribute(owner: Any, name: Any) -> Any:
    return hasattr(owner.python_type, name) if type(owner) is Text else DECLINED


def _plain(cls: type, item: Any, *rest: Any) -> Any:
    is_own = type(item) is Text and item.kind is cls and not rest
    return item.part(0, item.size) if is_own else DECLINED


def _sorted(item: Any, /, *rest: Any) -> Any:
    if not kind_of_text(item) or rest:
        return DECLINED
    return current().call(list, text_methods.in_order(as_text(item)))


def _length(item: Any, /) -> Any:
    return python_int(as_text(item).size)


_equal, _unequal = (functools.partial(_equality, is_equal) for is_equal in (True, False))
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    len: _length,
    bool: lambda item: python_scalar(build.at_most(1, as_text(item).size)),
    ord: _ord,
    chr: _chr,
    int: text_methods.parsed,
    str: functools.partial(_plain, str),
    bytes: functools.partial(_plain, bytes),
    sorted: _sorted,
    np.frombuffer: text_methods.as_array,
    getattr: _attribute,
    hasattr: _has_attribute,
    operator.getitem: _item,
    operator.contains: _contains,
    operator.is_: _is_same,
    operator.eq: _equal,
    operator.ne: _unequal,
    **dict.fromkeys([operator.add, operator.iadd], _add),
    **dict.fromkeys([operator.mul, operator.imul], _repeated),
    **{getattr(operator, name): functools.partial(_order, own) for name, own in _ORDERS.items()},
}
_CONSUMERS = (  # They go through the letters.
    *(set, frozenset, collections.Counter, list, tuple, min, max),
    *(iter, reversed, enumerate, zip, map, filter),
)
_SELECTING = (operator.eq, operator.ne, operator.is_, getattr, hasattr, str)


def _lowering(function: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """What computes this call, if anything, and its operands, of which a receiver is the first."""
    cls = type(function)
    if cls is BoundMethod:
        owner, name = function.receiver, function.name
    elif cls is MethodDescriptorType and args and function.__objclass__ is kind_of_text(args[0]):
        owner, name, args = args[0], function.__name__, args[1:]
    elif cls is BuiltinMethodType and function not in _FUNCTIONS:
        owner, name = function.__self__, function.__name__
    else:
        return _FUNCTIONS.get(function) if cls in (BuiltinMethodType, type) else None, args
    if type(owner) in _MAPPINGS and name == "get":
        return _get, (owner, *args)
    return METHODS.get(name) if kind_of_text(owner) else None, (owner, *args)


def _is_choice_of_texts(item: Any) -> bool:
    return type(item) is Choice and all(type(one) is str for one in item.options)


def _is_consumer(function: Any) -> bool:
    return type(function) in (type, BuiltinMethodType) and function in _CONSUMERS


def _is_described(item: Any) -> bool:
    return isinstance(item, Deferred) and kind_of_text(item) is not None


def _leaves(operands: Sequence[Any], opened: type) -> Iterator[Any]:
    for item in operands:
        yield from structures.split(item)[1] if type(item) is opened else [item]


def _is_for_run_time(function: Any, lower: Any, leaves: Sequence[Any]) -> bool:
    """For a call with no `Text` among its operands, which unrolling or a table may serve better."""
    if lower is METHODS["join"]:
        return True
    if lower is _item and len(leaves) == 2 and type(leaves[0]) in texts.KINDS:
        is_traced = isinstance(leaves[1], TracedScalar)
        return is_traced and type(leaves[0]) is bytes  # A letter of a string is `Picked`.
    numbers = [one.value for one in leaves if isinstance(one, TracedScalar)]
    is_picked = any(map(_is_described, leaves))
    is_formatted = any(type(one) is not Picked and _is_described(one) for one in leaves)
    if is_formatted and not any(
        isinstance(one, Opaque) and not kind_of_text(one) for one in leaves
    ):
        return function not in (operator.add, operator.iadd, operator.is_, str, getattr, hasattr)
    if function is operator.contains or function in _SELECTING:
        return False
    return any(lower is not _item or is_picked or not is_cheap(one) for one in numbers)


def _widen_inputs(function: Any, operands: Sequence[Any], leaves: Sequence[Any]) -> None:
    """Compared with a constant, or as a key among a few, a string selects code, and stays."""
    first, is_equality = operands[0], function is operator.eq or function is operator.ne
    if function in _SELECTING and not is_equality:
        return
    if Text in map(type, leaves):
        wanted, if_data = operands, False
    elif is_equality:
        are_inputs = all(id(one) in current().constant_texts for one in operands)
        wanted, if_data = operands if are_inputs and first is not operands[-1] else (), True
    elif type(first) in _COLLECTIONS:
        is_data = any(id(one) in current().constant_texts for one in operands[1:2])
        is_data = is_data and id(first) not in current().partial and len(first) > _MOST_OPTIONS
        wanted, if_data = operands[1:2] if is_data else (), True
    else:
        wanted, if_data = operands[:1], not any(isinstance(one, Traced) for one in leaves)
    for item in wanted:
        texts.wanted_at_run_time(item, if_data)


def call_on_text(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function is not print and current().decisions.has_texts:
        texts.note_use(_leaves([*args, *kwargs.values()], tuple))
    lower, operands = _lowering(function, args)
    if function is sorted or lower is METHODS["join"] or _is_consumer(function):
        for item in args:
            if type(item) is list and is_large_input(item, False) and kind_of_text(item[0]):
                to_dynamic(item, refuse("a loop runs over this list of texts", "use an array"), ())
    if lower is None:
        if _is_consumer(function):
            if any(map(_is_described, args)):
                given = (as_text(one) if _is_described(one) else one for one in args)
                return current().call(function, *given, **kwargs)
            if len(args) == 1:
                texts.wanted_at_run_time(args[0], if_data=True)
        if function is str.maketrans and all(type(one) is str for one in args):
            return function(*args, **kwargs)
        return DECLINED
    is_shown = function is chr or any(map(text_methods.may_be_text, operands))
    if not is_shown or not current().decisions.allows_texts:
        return DECLINED
    leaves = list(_leaves(operands, slice))
    if lower is _add and texts.is_in_loop():
        leaves = [
            texts.picked(one.options, one.tag) if _is_choice_of_texts(one) else one
            for one in leaves
        ]
        operands = tuple(leaves) if len(leaves) == len(operands) else operands
    has_text = Text in map(type, leaves)
    _widen_inputs(function, operands, leaves)
    if any(isinstance(one, Choice) for one in leaves):
        return DECLINED
    if not (has_text or _is_for_run_time(function, lower, leaves)):
        return DECLINED
    if kwargs and not (function is np.frombuffer and list(kwargs) == ["dtype"]):
        return DECLINED
    texts.note_walk()
    return lower(*operands, *kwargs.values())


RULES.call_on_text = call_on_text
