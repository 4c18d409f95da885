"""Pure calls on text that a run-time index has picked, such as `a[i] == b[j]` or `ord(c)`.

The call is made now for every text that it could be, and the index picks among the results.
"""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

from numfuse.capture import examples, iteration, libraries
from numfuse.capture.objects import BoundMethod
from numfuse.capture.operators import DECLINED
from numfuse.tracing import containers
from numfuse.tracing.deferred import Picked
from numfuse.tracing.tracers import python_int

_MOST_CALLS = 10_000


def _picked_in(function: Any, args: tuple[Any, ...]) -> list[Picked]:
    given = [function.receiver, *args] if type(function) is BoundMethod else args
    parts = (part for item in given for part in (item if type(item) is tuple else [item]))
    return list({id(part): part for part in parts if type(part) is Picked}.values())


def _is_reading(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether it looks a key up in a dict, whose values need not be constants."""
    if function in (operator.getitem, operator.contains):
        return type(args[0]) is dict
    return type(getattr(function, "__self__", None)) is dict and function.__name__ == "get"


def tabulated(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    picked = _picked_in(function, args)
    if not picked or kwargs or math.prod(len(item.texts) for item in picked) > _MOST_CALLS:
        return DECLINED
    if type(function) is BoundMethod:
        if type(function.receiver) is not Picked:
            return DECLINED
        function, args = getattr(str, function.name), (function.receiver, *args)
    is_reading = _is_reading(function, args)
    looked_at = containers.nested(args[function in (operator.getitem, operator.contains) :])
    leaves = looked_at if is_reading else containers.nested(args)
    if not (is_reading or examples.is_pure(function)) or not all(
        type(leaf) is Picked or libraries.is_constant(leaf) for leaf in leaves
    ):
        return DECLINED

    def result(*texts: str) -> Any:
        chosen = dict(zip(map(id, picked), texts, strict=True))
        return function(*containers.map_nested(lambda leaf: chosen.get(id(leaf), leaf), args))

    try:
        results = list(itertools.starmap(result, itertools.product(*(x.texts for x in picked))))
    except Exception:  # It may never happen at run time.
        return DECLINED
    if not iteration.is_table(results):
        return DECLINED
    position: Any = 0
    for item in picked:
        position = position * len(item.texts) + item.tag.dim
    return iteration.table_item(results, python_int(position), is_picked=True)
