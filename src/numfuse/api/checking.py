"""`check`."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from numfuse.api.jit import Jitted
from numfuse.api.profiling import refusal_of, runnable, unbound
from numfuse.api.tracebacks import hide_internals
from numfuse.api.transformed import Transformed
from numfuse.backends.reference import Reference
from numfuse.dispatch.settings import disable_jit
from numfuse.errors import CaptureError
from numfuse.ir.graph import Graph
from numfuse.reports.comparison import Check, Comparison, Outcome
from numfuse.reports.copies import duplicate, reachable, widened
from numfuse.reports.jitter import Jitter, may_round
from numfuse.reports.snapshots import ReachSnapshot, Snapshot, Undo

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_MOST_JITTERED_RUNS = 10
_UNMEASURED = "could be judged only beside the largest of their arrays"


class _Outcome(NamedTuple):
    seconds: float
    result: Any
    error: Exception | None


def _call(function: Callable[..., Any], is_plain: bool, arguments: Arguments) -> _Outcome:
    args, kwargs = arguments
    with disable_jit(is_plain), np.errstate(all="ignore"):
        start = time.perf_counter()
        try:
            result = function(*args, **kwargs)
        except CaptureError:
            raise
        except Exception as error:
            return _Outcome(time.perf_counter() - start, None, error)
        return _Outcome(time.perf_counter() - start, result, None)


def _excuse_rounding(
    comparison: Comparison,
    fast: Jitted[..., Any],
    graph: Graph,
    run: Callable[[Jitted[..., Any]], Outcome | None],
) -> list[str]:
    """Drop the differences that other rounding explains, and return notes on them."""
    from numfuse.backends.cpu.backend import CPU  # It loads LLVM.

    doubts, options = comparison.doubts, fast._options
    is_loose = options.fast_math or not isinstance(options.backend, CPU | Reference)
    if not doubts or not may_round(graph, is_loose):
        return []
    function = fast._with(backend=Jitter(is_loose), debug_nans=False)
    runs = filter(None, (run(function) for _ in range(_MOST_JITTERED_RUNS)))
    for one, other in itertools.pairwise(runs):
        comparison.excuse_by_jitter(one, other)
        if not comparison.doubts:
            break
    left = comparison.doubts
    comparison.excuse_unmeasured()
    reasons = {
        "other rounding moves them about as far": doubts - left,
        _UNMEASURED: left - comparison.doubts,
    }
    return [
        f"{n:,} floats differ by more than usual, but {why}." for why, n in reasons.items() if n
    ]


def _observed(
    fast: Jitted[..., Any],
    snapshot: Undo,
    inside: list[Any],
    side: Callable[[Arguments], _Outcome],
    arguments: Arguments,
) -> tuple[_Outcome, Outcome]:
    """Run one side, and undo it. What is `inside` the arguments is compared as part of them."""
    try:
        outcome = side(arguments)
        parts = [("the result", outcome.result), *fast._named(*arguments), *snapshot.state(inside)]
        return outcome, duplicate(parts)  # They may share memory with what is put back.
    finally:
        snapshot.restore()


def _compare(
    comparison: Comparison,
    notes: list[str],
    compiled: tuple[_Outcome, Outcome],
    plain: tuple[_Outcome, Outcome],
) -> bool:
    """Returns whether both calls returned."""
    (got, parts), (want, wanted) = compiled, plain
    if type(got.error) is not type(want.error):
        texts = (f"raises {item.error!r}" if item.error else "returns" for item in (got, want))
        comparison.note("the compiled function {}, where NumPy {}".format(*texts))
    elif want.error:
        notes.append(f"Both raise {type(want.error).__name__}: {want.error}")
    else:
        for (name, part), (_, model) in zip(parts, wanted, strict=True):
            comparison.add(name, part, model)
    return not (got.error or want.error)


def _check_breaks(fast: Jitted[..., Any], given: Arguments) -> Check:
    from numfuse.api.observing import Observation  # It loads LLVM.

    observation, own = Observation(fast, is_detailed=False), duplicate(given)
    observed = functools.partial(_observed, fast, ReachSnapshot(fast, own), reachable(own))
    plain = observed(functools.partial(_call, fast._function, True), duplicate(given))
    compiled = observed(functools.partial(_call, observation.function, False), own)
    comparison = Comparison()
    notes = ["It has graph breaks, so each side ran once, and its effects happened twice."]
    if _compare(comparison, notes, compiled, plain) and (doubts := comparison.doubts):
        comparison.excuse_unmeasured()
        if excused := doubts - comparison.doubts:
            notes.append(f"{excused:,} floats differ by more than usual, but {_UNMEASURED}.")
    compiling = observation.compile_seconds
    seconds = plain[0].seconds, compiled[0].seconds - compiling, compiling
    found = tuple(comparison.differences), comparison.max_error
    return Check(getattr(fast, "__name__", "main"), *found, *seconds, tuple(notes))


def _check(fast: Jitted[..., Any], given: Arguments) -> Check:
    from numfuse.reports.measuring import repeated  # It loads LLVM.

    own, start = duplicate(given), time.perf_counter()
    if refusal_of(fast, *own):
        return _check_breaks(fast, given)
    subject = runnable(fast, *own)
    subject.compile()
    compiling = time.perf_counter() - start
    notes, numpy = [], functools.partial(_call, fast._function, True)
    if is_transform := isinstance(fast, Transformed):
        notes.append("A transform has no plain form, so NumPy interpreted its graph.")
        numpy = functools.partial(_call, fast._with(backend="reference"), False)
    compiled = functools.partial(_call, fast, False)
    snapshot, inside = Snapshot(subject.program, subject.items), reachable(own)
    observed = functools.partial(_observed, fast, snapshot, inside)

    def jittered(function: Jitted[..., Any]) -> Outcome | None:
        try:
            outcome, parts = observed(functools.partial(_call, function, False), duplicate(given))
        except CaptureError:
            return None
        return None if outcome.error else parts

    def timed(side: Callable[[Arguments], _Outcome]) -> float:
        try:
            return side(own).seconds
        finally:
            snapshot.restore()

    (want, wanted), (got, parts) = observed(numpy, duplicate(given)), observed(compiled, own)
    comparison, seconds = Comparison(), [want.seconds, got.seconds]
    if _compare(comparison, notes, (got, parts), (want, wanted)):
        is_plain = not (is_transform or subject.is_shared or subject.has_effects)
        if comparison.doubts and is_plain and not subject.program.groups:
            doubts, (precise, models) = comparison.doubts, observed(numpy, widened(given))
            if not precise.error:
                comparison.excuse_by_precise(models)
            if comparison.doubts < doubts:
                notes.append(
                    "Some floats differ by more than usual, but NumPy's own are about as far from "
                    "its answer for wider floats."
                )
        notes += _excuse_rounding(comparison, fast, subject.optimised, jittered)
    if subject.has_effects:
        notes.append("Each side ran once, cold, so the effects of host calls happened twice.")
    elif not (got.error or want.error):
        runs = (functools.partial(timed, side) for side in (numpy, compiled))
        seconds = [median(repeated(run, subject)) for run in runs]
    found = tuple(comparison.differences), comparison.max_error
    return Check(subject.optimised.name, *found, seconds[0], seconds[1], compiling, tuple(notes))


def check(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Check:
    """Run a function compiled and as plain NumPy, and compare what the two do and how fast.

    Both get copies of the arguments, and changes to closures and globals are undone. A function
    with host calls or graph breaks runs once each way, so effects such as printing happen twice.
    """
    try:
        fast, args = unbound(function, args)
        return _check(fast, (args, kwargs))
    except BaseException as error:
        hide_internals(error)
        raise
