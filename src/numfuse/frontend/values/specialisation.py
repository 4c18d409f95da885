"""Value specialisation: gives Python the value of something traced, where capture can know it.

In `x.sum(axis=k + 1)`, the axis must be an int. `concrete` looks at what `k + 1` is computed from:

    constants alone                  it is evaluated now
    a scalar argument                capture starts again with `k` as a constant, which a guard
                                     compares at each later call
    a loop's index, or a branch      capture starts again with that unrolled, or decided
    array contents, or a host call   it cannot be known, which is a refusal
"""

from __future__ import annotations

import itertools
import linecache
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.decisions import Topic
from numfuse.frontend.origins import user_frames
from numfuse.frontend.trace import (
    HOOKS,
    LONG_LOOP,
    SHORT_LOOP,
    SMALL_LOOP,
    Leaf,
    Scope,
    Site,
    current,
    refuse,
)
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Node, Region, Value, values_in
from numfuse.ir.interpreter import Interpreter
from numfuse.ir.types import Array
from numfuse.ops import build
from numfuse.ops.control import If, Loop


@dataclass
class _Sources:
    """What some values are computed from."""

    nodes: list[Node] = field(default_factory=list)
    leaves: list[Leaf] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    data: bool = False  # Array contents or host calls. The search stops at the first.


def _sources(values: Iterable[Value]) -> _Sources:
    trace, found = current(), _Sources()
    pending, seen = list(values), set()

    def site_of(region: Region) -> Site | None:
        return region.site if isinstance(region, Scope) else None

    while pending and not found.data:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        node = value.producer
        if value in trace.scalar_inputs:
            found.leaves.append(trace.scalar_inputs[value])
        elif node is None or node.regions:
            if (site := site_of(node.regions[0] if node else value.region)) is not None:
                found.sites.append(site)
                # Only the condition, or the count, is certain to be needed.
                pending += node.operands[:1] if node else ()
            elif node and not _needs_a_run(node):
                found.nodes.append(node)
                pending += node.uses
            else:
                found.data = True
        elif _needs_a_run(node):
            found.data = True
        else:
            found.nodes.append(node)
            pending += node.uses
    return found


def _needs_a_run(node: Node) -> bool:
    return node.calls_host or any(each.op.mesh for each in (node, *node.nested))


def _evaluate(value: Value, sources: _Sources) -> Array:
    interpreter = Interpreter()
    if sources.leaves:
        examples = current().example_values.items()
        interpreter.arrays = {scalar: np.array(item, scalar.dtype) for scalar, item in examples}
    for node in sorted(dict.fromkeys(sources.nodes), key=lambda node: node.results[0].serial):
        interpreter.step(node)
    return interpreter.arrays[value]


def constant(value: Value) -> Array | None:
    """The contents of `value` if they follow from constants alone."""
    if not value.ndim and (known := build.known(value)) is not None:
        return known
    sources = _sources([value])
    if sources.data or sources.leaves or sources.sites:
        return None
    return _evaluate(value, sources)


def estimate(count: Dim) -> float:
    """A loop's count in the call that is being compiled, or infinity if that is not known."""
    if isinstance(count, int):
        return count
    sources = _sources([value := build.dim_value(count)])
    return math.inf if sources.data or sources.sites else int(_evaluate(value, sources))


def is_short(sites: Iterable[Site], heeds_size: bool = True) -> bool:
    """Whether Python can run all these branches and loops without making much code."""
    trace, sites = current(), set(sites)
    copies = math.prod(trace.trips.get(site, math.inf) for site in sites)
    size = max((trace.nodes - trace.entries.get(site, trace.nodes) for site in sites), default=0)
    return copies <= SHORT_LOOP and not (heeds_size and (copies - 1) * size > SMALL_LOOP)


def is_cheap(value: Value, heeds_size: bool = True) -> bool:
    """Whether `concrete` is likely to succeed without unrolling much."""
    sources = _sources([value])
    return not sources.data and is_short(sources.sites, heeds_size)


def are_cheap_keys(values: Iterable[Value], heeds_size: bool = True) -> bool:
    """As `is_cheap`, for all at once, where a branch or a table can do without the values."""
    sources = _sources(values := list(values))
    is_short_way = not sources.data and is_short(sources.sites, heeds_size)
    return is_short_way and not (sources.sites and _follow_from_data(values))


def _follow_from_data(values: Iterable[Value]) -> bool:
    """Whether an input array flows into them, also through the regions that have ended."""
    trace, pending, seen = current(), list(values), set[Value]()
    carried: dict[Value, tuple[Value, Value]] = {}  # By a loop's parameter.
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if (node := value.producer) is None:
            if value.region is trace.root and value.ndim:
                return True
            pending += carried.get(value, ())
        elif isinstance(node.op, Loop):
            (body,), initial = node.regions, node.operands[2:]
            carried |= zip(
                body.parameters[1:], zip(initial, body.results[1:], strict=True), strict=True
            )
            pending += body.results[0], body.parameters[1 + node.results.index(value)]
        elif isinstance(node.op, If):
            at = node.results.index(value)
            pending += node.operands[0], *(region.results[at] for region in node.regions)
        else:
            pending += node.uses
    return False


def _varies(sources: _Sources) -> bool:
    return not current().decisions[Topic.VARYING].keys().isdisjoint(sources.leaves)


def is_steady(value: Value) -> bool:
    """Whether `concrete` is cheap, and would not cost a compile at nearly every call."""
    return is_cheap(value) and not _varies(_sources([value]))


def is_only_an_index(value: Value) -> bool:
    """Whether `value` follows from the index of the open loop, which is too long for host calls."""
    trace, sources = current(), _sources([value])
    is_long = LONG_LOOP <= trace.trips.get(trace.scope.site, 0) < math.inf
    return is_long and not sources.data and trace.scope.site in sources.sites


def concrete(value: Value, use: str, holder: object = None) -> Array:
    """The contents of `value`, which Python needs for `use`. May restart capture, or refuse."""
    if (known := constant(value)) is not None:
        return known
    need = refuse(
        f"Python needs {use} here, but {describe_value(holder)} is known only at run time",
        "put the calling code in a file: it has no source, so it cannot be rewritten"
        if _lacks_source()
        else "keep such values in arrays and NumPy calls, or pass this one as a Python argument",
    )
    return concrete_for(value, need)


def _lacks_source() -> bool:
    frame = next(user_frames(), None)
    return frame is not None and HOOKS not in frame.f_globals


def concrete_for(value: Value, need: CaptureError) -> Array:
    """As `concrete`, with the refusal to give if the value cannot be known."""
    trace, sources = current(), _sources([value])
    if trace.objection and (sources.data or not is_short(sources.sites)):
        raise trace.objection(need)
    if sources.data or sources.sites:
        raise trace.decisions.make_static(None if sources.data else sources.sites[0], need)
    if sources.leaves:
        trace.decisions.require(Topic.SPECIALISED, *sources.leaves, need=need)
    return _evaluate(value, sources)


def prefer_static(dim: Dim) -> Dim:
    """A size, as an int if specialising on Python arguments can make it one, which runs faster."""
    if isinstance(dim, int):
        return dim
    decisions, sources = current().decisions, _sources(values_in([dim]))
    if sources.data or sources.sites or _varies(sources):
        return dim
    if sources.leaves:
        decisions.require(Topic.SPECIALISED, *sources.leaves)
    return int(concrete(build.dim_value(dim), "a size"))


def prefer_constant(value: Value) -> None:
    """Specialise on the numbers that `value` follows from, unless they are known to change."""
    sources = _sources([value])
    if sources.leaves and not (sources.data or sources.sites or _varies(sources)):
        current().decisions.require(Topic.SPECIALISED, *sources.leaves)


def describe_value(item: object) -> str:
    """Name `item` by the user's variable, or else by the expression that is running."""
    for frame in itertools.islice(user_frames(), 1):
        for name, held in frame.f_locals.items():
            if held is item and item is not None and not name.startswith(HOOKS):
                return f"`{name}`"
        positions = frame.f_code.co_positions()
        line, last_line, start, end = next(itertools.islice(positions, frame.f_lasti // 2, None))
        if line and line == last_line:
            text = linecache.getline(frame.f_code.co_filename, line).encode()[start:end]
            if text:
                return f"a value in `{text.decode(errors='replace')}`"
    return "a value"
