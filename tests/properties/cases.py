"""A generated program, the ways to run it, and how a failing one is made smaller."""

import ast
import copy
import dataclasses
import itertools
import linecache
import math
import sys
import warnings

import numpy as np
from harness import agree, duplicate

import numfuse as nf
from numfuse.backends.codegen.llvm.target import LEVELS, host
from numfuse.backends.cpu.backend import CPU
from numfuse.backends.reference import Reference
from numfuse.ir.verifier import verify

_MOST_LINES = 200_000
_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class Case:
    source: str  # Defines `program`.
    calls: list  # The arguments of each call.
    dynamic_axes: dict | None = None
    tolerance: float = 0  # If set, the plain result is an estimate, or NaN where there is none.

    def function(self):
        name = f"<program {next(_numbers)}>"
        linecache.cache[name] = (len(self.source), None, self.source.splitlines(True), name)
        namespace = {"np": np, "nf": nf, "math": math, "__name__": "generated"}
        exec(compile(self.source, name, "exec"), namespace)
        return namespace["program"]

    def compiled(self, function, backend):
        return nf.jit(function, backend=backend, strict=True, dynamic_axes=self.dynamic_axes)

    def compare(self, backend):
        function = self.function()
        fast = self.compiled(function, backend)
        for arguments in self.calls:
            if self.tolerance:
                _agree_with_estimate(fast, function, arguments, self.tolerance)
            else:
                agree(fast, function, *arguments, exact=True)

    def __str__(self):
        def show(item):
            if isinstance(item, np.ndarray):
                return f"{item.dtype}{list(item.shape)} strides {item.strides}"
            return repr(item)

        calls = [f"# called with {', '.join(map(show, call))}" for call in self.calls]
        return "\n".join([self.source, *calls, f"# dynamic_axes={self.dynamic_axes}"])


class Verified(Reference):
    """The interpreter, for graphs that are well formed."""

    def compile(self, graph):
        verify(graph)
        return super().compile(graph)


class ForArm(Reference):
    """Generates code that this machine need not be able to run."""

    def compile(self, graph):
        assert "numfuse_main" in CPU(LEVELS["neon"]).as_text(graph, "asm")
        return super().compile(graph)


def other_processors():
    found = {"scalar": CPU(dataclasses.replace(host(), vector_bytes=0)), "neon": ForArm()}
    for name in ("avx2", "sse4"):
        if all(host().has(feature[1:]) for feature in LEVELS[name].features.split(",")):
            found[name] = CPU(LEVELS[name])
    return found


def _agree_with_estimate(fast, function, arguments, tolerance):
    try:
        want = function(*arguments)
    except Exception:
        agree(fast, function, *arguments)
        return
    got = fast(*arguments)
    np.testing.assert_allclose(got, np.where(np.isnan(want), got, want), tolerance, tolerance)


def fault(case, backend):
    """How the compiled function differs from NumPy, as an exception, or None."""
    try:
        case.compare(backend)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A missing exception is pytest's failure, not an Exception.
        return error
    return None


def _outcomes(case):
    """The type of what each plain call raises. One that does not end raises TimeoutError."""
    lines = itertools.count()

    def count(frame, event, argument):
        if next(lines) > _MOST_LINES:
            raise TimeoutError
        return count if frame.f_globals is function.__globals__ else None

    function, previous, found = case.function(), sys.gettrace(), []
    for arguments in map(duplicate, case.calls):
        sys.settrace(count)
        try:
            with warnings.catch_warnings(action="ignore"):
                function(*arguments)
        except Exception as error:
            found.append(type(error))
        finally:
            sys.settrace(previous)
    return set(found)


def _edits(tree):
    """Lists of nodes, each with a position in it and something smaller to put there."""
    for node in ast.walk(tree.body[0]):
        for field in ("body", "orelse", "elts"):
            items = getattr(node, field, None)
            for position in reversed(range(len(items))) if isinstance(items, list) else ():
                yield items, position, []
                if isinstance(items[position], ast.If | ast.For | ast.While):
                    yield items, position, items[position].body


def _smaller(source, attempt):
    """The source with its edit of this number, or None if it has no more."""
    tree = ast.parse(source)
    for items, position, replacement in itertools.islice(_edits(tree), attempt, None):
        items[position : position + 1] = copy.deepcopy(replacement)
        return ast.unparse(tree) + "\n"
    return None


def shrink(case, backend):
    """Drop calls, statements and results, for as long as the same kind of fault remains."""
    kind, outcomes = type(fault(case, backend)), _outcomes(case)

    def still_fails(candidate):
        try:
            return _outcomes(candidate) <= outcomes and type(fault(candidate, backend)) is kind
        except SyntaxError:
            return False

    singles = (dataclasses.replace(case, calls=[call]) for call in case.calls)
    case = next(filter(still_fails, singles), case)
    if case.dynamic_axes and still_fails(static := dataclasses.replace(case, dynamic_axes=None)):
        case = static
    before = None
    while case.source != before:
        before, attempt = case.source, 0
        while source := _smaller(case.source, attempt):
            if still_fails(candidate := dataclasses.replace(case, source=source)):
                case = candidate
            else:
                attempt += 1
    return case
