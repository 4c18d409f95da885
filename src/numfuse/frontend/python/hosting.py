"""Calls, in Python, a function of the user's that is not to be compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numfuse.frontend.host.callbacks import call_host
from numfuse.frontend.host.effects import intended
from numfuse.frontend.python.examples import Lesson
from numfuse.frontend.python.rehearsal import rehearse
from numfuse.frontend.trace import current
from numfuse.frontend.values import lowerings, structures
from numfuse.frontend.values.storage import Allocation
from numfuse.frontend.values.tracers import NOTHING, TracedArray
from numfuse.ops import build


def call_in_python(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name, trace = lowerings.name_of(function), current()
    findings = rehearse(name, function, args, kwargs)
    is_known = all(leaf is not NOTHING for leaf in structures.nested(findings.expected))
    if trace.decisions.may_break and (findings.is_shared or not is_known):
        raise intended(f"`{name}` returns a Python object", "return new arrays and numbers")
    arrays = [item for item in findings.changed if isinstance(item, TracedArray)]
    if len(arrays) < len(findings.changed):
        raise intended(f"`{name}` changes its argument", "have it return the new value")
    given = [one for one in structures.nested((args, kwargs)) if isinstance(one, TracedArray)]
    if any(one is not other and one.cell is other.cell for one in arrays for other in given):
        message = f"`{name}` is given two views of one array, and may change one"
        raise intended(message, "pass the array once, or pass a `.copy()`")
    result = call_host(name, function, args, kwargs, findings.expected, arrays, is_explicit=True)
    if not findings.is_shared:
        return result
    for leaf in structures.nested(result):
        if isinstance(leaf, TracedArray):  # It may be a global, which no cell stands for.
            leaf.cell.link(Allocation(-1), build.constant(True), exact=False)
    return Lesson(viewed=given).adjust(result)
