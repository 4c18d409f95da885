"""Pure calls on text that a run-time index has picked, such as `a[i] == b[j]` or `ord(c)`.

The call is made now for every text that it could be, and the index picks among the results.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import operator
from typing import Any

from numfuse.frontend.containers import iteration
from numfuse.frontend.containers.deferred_text import Picked
from numfuse.frontend.python import examples, library_calls
from numfuse.frontend.python.objects import BoundMethod
from numfuse.frontend.values import structures
from numfuse.frontend.values.abstract_values import identical
from numfuse.frontend.values.lowerings import DECLINED
from numfuse.frontend.values.tracers import python_int

_MOST_CALLS = 10_000
_MAPPINGS = (dict, collections.OrderedDict, collections.Counter)


def _has_picked(function: Any, args: tuple[Any, ...]) -> bool:
    given = [function.receiver, *args] if type(function) is BoundMethod else args
    parts = (part for item in given for part in (item if type(item) is tuple else [item]))
    return Picked in map(type, parts)


def _is_get(function: Any) -> bool:
    return type(getattr(function, "__self__", None)) in _MAPPINGS and function.__name__ == "get"


def _is_inert(item: Any) -> bool:
    """Whether using this has no effect, as reading a `defaultdict` or calling a function may."""
    if type(item) in (tuple, list, slice, *_MAPPINGS):
        return all(map(_is_inert, structures.split(item)[1]))
    is_code = callable(item) and not examples.is_pure(item)
    return type(item) is Picked or (library_calls.is_constant(item) and not is_code)


def tabulated(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs or not _has_picked(function, args):
        return DECLINED
    if type(function) is BoundMethod:
        if type(function.receiver) is not Picked:
            return DECLINED
        function, args = getattr(str, function.name), (function.receiver, *args)
    # The values of a dict that is only read need not be constants.
    if function in (operator.getitem, operator.contains) and type(args[0]) in _MAPPINGS:
        function, args = functools.partial(function, args[0]), args[1:]
    elif not (_is_get(function) or examples.is_pure(function)):
        return DECLINED
    picked = list({id(x): x for x in structures.nested(args) if type(x) is Picked}.values())
    if not picked or not _is_inert(args) or math.prod(len(x.texts) for x in picked) > _MOST_CALLS:
        return DECLINED

    def result(*texts: str) -> Any:
        chosen = dict(zip(map(id, picked), texts, strict=True))
        return function(*structures.map_nested(lambda leaf: chosen.get(id(leaf), leaf), args))

    try:
        results = list(itertools.starmap(result, itertools.product(*(x.texts for x in picked))))
    except Exception:  # It may never happen at run time.
        return DECLINED
    if not iteration.is_table(results):
        return DECLINED
    if all(identical(results[0], other) for other in results):
        return results[0]
    position: Any = 0
    for item in picked:
        position = position * len(item.texts) + item.tag.dim
    return iteration.table_item(results, python_int(position), is_picked=True)
