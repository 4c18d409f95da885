"""Captures branches and loops from Python functions that run their parts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from numfuse.errors import CaptureError
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Region, Value, bind_results, emit, values_in
from numfuse.ir.types import GraphError
from numfuse.ops import build
from numfuse.ops.control import If, Loop, index_parameter
from numfuse.tracing.concrete import concrete_for, constant
from numfuse.tracing.joins import Join, Path
from numfuse.tracing.origins import user_frames
from numfuse.tracing.raising import emit_raise
from numfuse.tracing.templates import bound
from numfuse.tracing.trace import Restart, Site, current, refuse
from numfuse.tracing.tracers import UNBOUND, Choice

_MOST_PASSES = 12  # Over a loop's body, for the types of its variables to settle.
_DEEPEST_RECURSION = 8  # Through one run-time branch, before it is decided while capturing.


def site_here(statement: Hashable) -> Site:
    """Tell the uses of one statement apart by the lines that called it."""
    return (statement, tuple(frame.f_lineno for frame in user_frames()))


def static_need(site: Any) -> CaptureError | None:
    """Why Python has to run this branch or loop itself, if it does."""
    sites = current().plan.static_sites
    return (sites.get(site) or sites.get(site[0])) if site and sites else None


def _limit_recursion(site: Any) -> None:
    trace = current()
    around: list[Any] = [scope.site for scope in trace.scope.chain() if scope.site]
    if site and sum(outer[0] == site[0] for outer in around) >= _DEEPEST_RECURSION:
        need = refuse(
            "this recursion ends on a condition that is known only at run time",
            "write it as a `while` loop",
        )
        raise trace.make_static(site[0], need)


def _follow(run: Callable[[], Any], site: Site | None, is_guess: bool = False) -> Path:
    """Capture one path. What it raises is raised at run time, if the path is taken."""
    trace, path = current(), Path(site)
    host_calls = len(trace.host_calls)
    with path.entered():
        try:
            path.result = run()
        except (Restart, KeyboardInterrupt, RecursionError, GraphError):
            raise
        except BaseException as error:
            if isinstance(error, CaptureError) and not is_guess:
                raise
            emit_raise(error)
            path.raises = True
            del trace.host_calls[host_calls:]  # Building an error's message is no host call.
    return path


def _require_same_layouts(join: Join, site: Site | None) -> None:
    if slot := join.reshaped_container():
        frame = next(user_frames(), None)
        names = (
            [name for name, held in frame.f_locals.items() if held is slot.owner] if frame else []
        )
        what = f"the {slot.name} `{names[0]}`" if names else f"a {slot.name}"
        need = refuse(
            f"the length or the keys of {what} change in this branch or loop",
            "fill an array that is made beforehand, or give every key a value beforehand",
        )
        trace = current()
        around = (scope.site for scope in trace.scope.chain() if scope.site)
        raise trace.make_static(site or next(around, None), need)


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
    _limit_recursion(site)
    join, paths = Join(), []
    for side, other in ((if_true, if_false), (if_false, if_true)):
        path = _follow(side, site, is_guess)
        if path.raises:  # Then the other side needs no region, and nothing needs merging.
            regions = [path.scope, Region()]
            emit(If(()), [condition], regions if side is if_true else regions[::-1])
            return other()
        paths.append(path)
    join.cover(paths)
    _require_same_layouts(join, site)
    return join.emit_branch(condition, paths)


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


def loop(count: Dim, proceed: Value, body: Callable[[Dim], Value], site: Site | None) -> None:
    """Capture a loop whose `body` takes the index and returns whether to go on.

    The body is captured again until what it leaves behind fits what it was given.
    """
    _limit_recursion(site)
    trace, join = current(), Join()
    going_on: list[Value] = []

    def iteration() -> None:
        scope = trace.scope
        index = index_parameter(scope, count)
        carried: list[Value] = []
        for declared in join.types():
            carried.append(scope.parameter(bind_results(declared, carried)))
        join.assign(carried)
        going_on.append(body(index.dim))

    for _ in range(_MOST_PASSES):
        path = _follow(iteration, site)
        grew = join.cover([Path(), path])
        _require_same_layouts(join, site)
        if not grew:
            break
    else:
        raise trace.make_static(site, _unsettled(join))
    with path.entered():
        following = join.values(path)
        path.scope.results = [build.constant(False) if path.raises else going_on[-1], *following]
    operands = [build.dim_value(count), proceed, *join.values(Path())]
    results = list(emit(Loop(), operands, [path.scope]).results)
    if dims.nonnegative(count - 1) and build.known(proceed) and not path.raises:
        # The body has run, so a variable that it always sets is no longer in doubt.
        sizes = set(values_in(size for result in results for size in result.shape))
        for position, value in enumerate(following):
            known = None if value.ndim or results[position] in sizes else build.known(value)
            if known is not None:
                results[position] = build.constant(known)
    join.assign(results)


def _unsettled(join: Join) -> CaptureError:
    name = getattr(join.slots.get(join.most_varied()), "name", "a variable")
    return refuse(
        f"`{name}` holds a different kind of value after each iteration of this loop",
        f"give `{name}` the same type, number of dimensions and length at the end of the body",
    )
