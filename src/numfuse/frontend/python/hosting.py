"""Calls, in Python, a function of the user's that is not to be compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numfuse.errors import CaptureError
from numfuse.frontend.host.callbacks import call_host
from numfuse.frontend.python.examples import Lesson
from numfuse.frontend.python.rehearsal import rehearse
from numfuse.frontend.trace import refuse
from numfuse.frontend.values import lowerings, representations, structures
from numfuse.frontend.values.storage import Allocation
from numfuse.frontend.values.tracers import TracedArray
from numfuse.ops import build


def call_in_python(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], need: CaptureError | None = None
) -> Any:
    """With `need`, the user has not asked for this, and that is the refusal if it is in doubt."""
    name = lowerings.name_of(function)
    findings = rehearse(name, function, args, kwargs)
    if need and not findings.is_complete:
        raise need
    arrays = [item for item in findings.changed if isinstance(item, TracedArray)]
    for item in findings.changed:
        if not isinstance(item, TracedArray):
            change = refuse(f"`{name}` changes its argument", "have it return the new value")
            raise representations.to_host(item, need or change)
    given = [one for one in structures.nested((args, kwargs)) if isinstance(one, TracedArray)]
    if any(one is not other and one.cell is other.cell for one in arrays for other in given):
        message = f"`{name}` is given two views of one array, and may change one"
        raise need or refuse(message, "pass the array once, or pass a `.copy()`")
    result = call_host(
        name, function, args, kwargs, findings.expected, arrays, is_explicit=not need, may_keep=True
    )
    if not findings.is_shared:
        return result
    for leaf in structures.nested(result):
        if isinstance(leaf, TracedArray):  # It may be a global, which no cell stands for.
            leaf.cell.link(Allocation(-1), build.constant(True), exact=False)
    return Lesson(viewed=given).adjust(result)
