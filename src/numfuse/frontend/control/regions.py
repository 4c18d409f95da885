"""Turns branches and loops into the graph's `If` and `Loop`, given functions that run their parts.

A branch on a run-time condition is traced on both sides, and `joins.py` merges what they change.
A loop's body is traced until a fixed point, since what it carries is known only once it has run:

    total = 0
    for x in xs:       pass 1    `total` enters as the constant 0, and leaves as a float64
        total += x     pass 2    it enters as the join of those, and what leaves fits that

The last pass becomes the loop's region, with the phis of that join as its carried values.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend import budget
from numfuse.frontend.control.escapes import drop_local_pools
from numfuse.frontend.control.fixpoints import Fixpoint
from numfuse.frontend.control.flags import check_waiting
from numfuse.frontend.control.joins import Join, Path, unsettled
from numfuse.frontend.origins import user_frames
from numfuse.frontend.trace import Site, Slot, current
from numfuse.frontend.values.abstract_values import depth
from numfuse.frontend.values.convert import value_of
from numfuse.frontend.values.mixed import Number
from numfuse.frontend.values.reconstruction import bound
from numfuse.frontend.values.specialisation import (
    concrete_for,
    constant,
    estimate,
    is_cheap,
    is_steady,
)
from numfuse.frontend.values.storage import retype
from numfuse.frontend.values.tracers import NOTHING, UNBOUND, Choice, TracedScalar
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.graph import Node, Region, Value, bind_results, emit
from numfuse.ir.types import BOOL, INDEX_SCALAR, TAG, ArrayType, DType
from numfuse.ops import build
from numfuse.ops.control import If, Loop, index_parameter

_MOST_PASSES = 16  # Over a loop's body, for the types of its variables to settle.
_MOST_DEPTHS = 3  # A structure that each pass nests deeper, such as a linked list, never settles.
_DEEPEST_RECURSION = 8  # Through one run-time branch, before its calls stop being inlined.


def site_here(statement: Hashable) -> Site:
    """Tell the uses of one statement apart by the lines that called it."""
    return (statement, tuple(frame.f_lineno for frame in user_frames()))


def static_need(site: Any) -> CaptureError | None:
    """Why Python has to run this branch or loop itself, if it does."""
    decisions = current().decisions
    return (decisions.static_need(site) or decisions.static_need(site[0])) if site else None


def _limit_recursion(site: Any, condition: Value | None = None) -> None:
    trace = current()
    scopes: list[Any] = list(trace.scope.chain())
    levels = [at for at, one in enumerate(scopes) if site and one.site and one.site[0] == site[0]]
    if len(levels) >= _DEEPEST_RECURSION:
        need = budget.ends_on_data()
        may_gain = budget.gains_by_inlining(trace, scopes[: levels[-1]])
        if not (condition and may_gain and is_steady(condition)):
            need = budget.stop_inlining(trace, trace.calling, need)
        trace.decisions.for_inlining.append(need)
        raise trace.decisions.make_static(site[0], need)


class NewKeys(Exception):
    """A loop gives a dict keys that it lacked, which its first iteration alone may do."""


def _follow(run: Callable[[], Any], site: Site | None, is_guess: bool = False) -> Path:
    """Capture one path. What it raises is raised at run time, if the path is taken."""
    path = Path(site)
    path.scope.can_fail = True
    with path.entered():
        path.result, path.raises = current().exceptions.run(run, is_guess)
    drop_local_pools(path)
    return path


def branch(
    condition: Value,
    if_true: Callable[[], Any],
    if_false: Callable[[], Any],
    statement: Hashable = None,
    is_guess: bool = False,
) -> Any:
    """Capture both sides, merge what they change, and return the merge of what they return.

    With `is_guess`, a side may be one that never runs, so its refusals wait until it does.
    """
    known = constant(condition)
    site = site_here(statement) if known is None and statement is not None else None
    if need := static_need(site):
        known = concrete_for(condition, need)
    if known is not None:
        return if_true() if known else if_false()
    _limit_recursion(site, condition)
    trace, join, paths = current(), Join(), list[Path]()
    if site:
        trace.trips[site] = 1 if is_cheap(condition, heeds_size=False) else math.inf
    # Work on the side that is followed first is lost if the other raises. In nested branches that
    # would double with each level, so a side that has raised before goes first.
    for taken in (False, True) if site in trace.raising else (True, False):
        path = _follow(if_true if taken else if_false, site, is_guess)
        if path.raises:  # Then the other side needs no region, and nothing needs merging.
            emit(If(()), [condition], [path.scope, Region()] if taken else [Region(), path.scope])
            if site and not taken:
                trace.raising.add(site)
            return if_false() if taken else if_true()
        paths.insert(0 if taken else 1, path)
    join.cover(paths)
    join.require_same_layouts(site)
    result = join.emit_branch(condition, paths)
    trace.exceptions.resume()
    return result


def switch(index: Value, cases: Sequence[Callable[[], Any]], first: int = 0) -> Any:
    """`cases[index - first]()`, for an index that is in range."""
    if len(cases) == 1:
        return cases[0]()
    half = len(cases) // 2
    return branch(
        build.apply("less", index, first + half),
        lambda: switch(index, cases[:half], first),
        lambda: switch(index, cases[half:], first + half),
        is_guess=True,
    )


def _unbound() -> Any:
    return bound(UNBOUND)


def for_each_option(
    choice: Choice, use: Callable[[Any], Any], if_unbound: Callable[[], Any] = _unbound
) -> Any:
    choice.check_live()
    cases = [
        if_unbound if held is UNBOUND else functools.partial(use, held) for held in choice.options
    ]
    return switch(choice.tag, cases)


def for_each_dtype(present: Mapping[DType, Value], use: Callable[[DType], Any]) -> Any:
    """`use` the dtype of an array of numbers, given whether any has each dtype. Some do."""

    def among(met: list[DType], open: list[DType]) -> Any:
        open = [one for one in open if not met or np.result_type(*met, one) != np.result_type(*met)]
        if not open or len(met) + len(open) == 1:
            return use(np.result_type(*met, *open))
        first, *others = open
        return branch(
            present[first],
            lambda: among([*met, first], others),
            lambda: among(met, others),
            is_guess=True,
        )

    widest_first = sorted(present, key=lambda dtype: Number(dtype, False).rank())
    return among([dtype for dtype in widest_first if build.known(present[dtype])], widest_first)


def loop(
    count: Dim,
    proceed: Value,
    body: Callable[[Dim], Value],
    site: Site | None,
    may_peel: bool = False,
    variables: Iterable[Slot] = (),
    collector: Callable[[Join, Dim], Any] | None = None,
) -> None:
    """Capture a loop whose `body` takes the index and returns whether to go on.

    The body is captured again until what it leaves behind fits what it was given. A `collector`
    may then add garbage collection to it: see `heap/collection.py`.
    """
    _limit_recursion(site)
    trace, join, fixpoint = current(), Join(), Fixpoint(site, variables)
    fixpoint.resume(join)
    if site:
        trace.trips[site] = estimate(count)

    def iteration() -> TracedScalar:
        scope, trace.entries[site] = trace.scope, trace.nodes
        index = scope.index = index_parameter(scope, count)
        scope.visit = fixpoint.visit
        carried: list[Value] = []
        for declared in join.types():
            carried.append(scope.parameter(bind_results(declared, carried)))
        join.assign(carried)
        if trace.exceptions.handlers:
            trace.exceptions.set_cause(0)
        trace.snapshot(starts_iteration=True)
        return TracedScalar(body(index.dim))

    depths: set[int] = set()
    for _ in range(_MOST_PASSES):
        path = _follow(iteration, site)
        going_on, path.result = path.result, NOTHING
        grew = join.cover([Path(), path])
        reshaped = join.reshaped_containers()
        if may_peel and reshaped and all(isinstance(slot.owner, dict) for slot in reshaped):
            raise NewKeys
        join.require_same_layouts(site, is_loop=True)
        depths.add(max(map(depth, join.abstracts.values())))
        if not grew or len(depths) > _MOST_DEPTHS:
            break
        path.forget()
    if grew:
        name = getattr(join.slots.get(join.most_varied()), "name", "a variable")
        if len(depths) > _MOST_DEPTHS and trace.decisions.may_break:
            raise unsettled(name)  # Unrolled, each use of it would branch on every depth.
        raise trace.decisions.make_static(site, unsettled(name))
    fixpoint.keep(join)
    collection = None if path.raises or not collector else collector(join, count)
    with path.entered():
        following = join.values(path)
        wanted = build.constant(False) if going_on is NOTHING else value_of(going_on, BOOL)
        wanted = build.all_of(wanted, trace.exceptions.has_none())
        limit = collection and collection.emit(following)
        path.scope.results = [wanted, *following, *([limit] if limit else [])]
    path.forget()
    check_waiting(path.scope, count)
    operands = [build.dim_value(count), proceed, *join.values(Path())]
    operands += [collection.first_limit(operands[2:])] if collection and limit else []
    node = emit(Loop(), operands, [path.scope])
    join.assign(list(node.results) if path.raises else _foreseen(node, count))
    trace.exceptions.resume()


def _foreseen(node: Node, count: Dim) -> list[Value]:
    """A loop's results, as constants or sizes where they are plain from its body."""
    (body,), (_, proceed, *initial) = node.regions, node.operands
    columns = list(zip(node.results, initial, body.parameters[1:], body.results[1:], strict=True))
    found: dict[Symbol, Value] = {}
    for result, first, _, new in columns:
        if result.type == ArrayType((), TAG) and (known := build.known(new)) is not None:
            runs = build.all_of(proceed, build.at_most(1, count))
            found[result] = build.select(runs, build.constant(known), first)
    has_run, is_counted = dims.nonnegative(count - 1), build.known(body.results[0])
    for result, first, old, new in columns if build.known(proceed) else ():
        if result.ndim:
            sizes = result.type.map_dims(lambda n: dims.substitute(n, lambda s: _dim(found, s)))
            found[result] = retype(result, sizes.shape)
        elif has_run and (known := build.known(new)) is not None:
            found[result] = build.constant(
                known
            )  # So a variable that is always set is in no doubt.
        elif is_counted and result.type == INDEX_SCALAR and _is_small(step := new.dim - old.dim):
            found[result] = build.dim_value(first.dim + step * dims.maximum(count, 0))
    return [found.get(result, result) for result in node.results]


def _dim(found: dict[Symbol, Value], symbol: Symbol) -> Dim | None:
    return found[symbol].dim if symbol in found else None


def _is_small(step: Dim) -> bool:
    return isinstance(step, int) and abs(step) < 2**16
