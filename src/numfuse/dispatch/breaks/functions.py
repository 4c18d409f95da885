"""The functions that run under one `jit` without being one graph, each with its sites.

When a driver calls a function of the user's, or hands one to a library that only calls it, that
function's own driver takes its place. So the loops of a callee, and of a callback for SciPy or a
thread pool, become regions too.
"""

from __future__ import annotations

import ast
import functools
import inspect
import operator
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, TypeAlias

import numpy as np

from numfuse.dispatch.breaks.constants import Constants
from numfuse.dispatch.breaks.observers import Observer
from numfuse.dispatch.breaks.regions import Compiled, RegionSite, Run, has_stack_to_compile
from numfuse.dispatch.misses import Policy
from numfuse.dispatch.options import Options
from numfuse.errors import CaptureError
from numfuse.frontend.boundary.signature import Wrapper, unwrapped
from numfuse.frontend.breaks import drivers
from numfuse.frontend.breaks.direct import direct_driver
from numfuse.frontend.breaks.drivers import REFUSED, REGION, RESULT, Anatomy
from numfuse.frontend.breaks.outlining import Outlined, parsed
from numfuse.frontend.breaks.probes import PROBE
from numfuse.frontend.decisions import SharedBudget
from numfuse.frontend.origins import is_users
from numfuse.frontend.rewrite import source
from numfuse.frontend.rewrite.desugaring import BLOCK

Compiler: TypeAlias = Callable[[FunctionType, Options, Policy], Compiled]
# A call site whose callee has no region to show is turned off, after so many calls. If the callee
# has a loop that is yet to be reached, it waits longer.
_TRIAL_CALLS, _PATIENT_CALLS = 16, 1024
_RENEWAL_CALLS = 64  # A new driver takes milliseconds, and a site that is off only nanoseconds.
# These only call the functions that they are given: they neither compare nor pickle them.
_HIGHER_ORDER = (
    *("scipy.optimize.", "scipy.integrate.", "scipy.differentiate.", "scipy.sparse.linalg."),
    *("scipy.ndimage.", "scipy.stats._resampling.", "matplotlib.animation."),
    *("concurrent.futures.thread.", "multiprocessing.pool.ThreadPool", "threading.Thread"),
    *("numpy.apply_along_axis", "numpy.fromfunction", "timeit."),
    *("builtins.map", "builtins.filter", "builtins.sorted", "builtins.min", "builtins.max"),
    *("_functools.reduce", "itertools.starmap", "itertools.accumulate"),
)
_PANDAS_METHODS = "apply map agg aggregate transform pipe filter combine sort_values".split()  # noqa: SIM905
# The callback is the first callable, or has one of these names. Other functions are passed on.
_CALLBACKS = frozenset(
    """
    key target func fun f function func1d jac hess hessp fprime Dfun callback events statistic
    matvec rmatvec matmat init_func stmt
    """.split()  # noqa: SIM905
)
_ELSEWHERE = ("workers", "engine")  # With these keywords they may, after all.

# These stand between a driver and its callee. See `CallSite._in_callers_place`.
_FORWARD = """
def forward(swap, callee, /, *args, **kwargs):
    args, kwargs = swap(callee, args, kwargs)
    return callee(*args, **kwargs)
"""
_CONSTRUCT = """
def construct(new, check, cls, initialise, /, *args, **kwargs):
    made = new(cls)
    check(initialise(made, *args, **kwargs))
    return made
"""


class Drivers:
    """`warn` is told each refusal that leaves a statement to Python."""

    def __init__(
        self,
        function: Any,
        options: Options,
        compiler: Compiler,
        warn: Callable[[CaptureError], None],
        observer: Observer,
    ) -> None:
        self._function = function  # The one that the user has decorated.
        self.options, self.compiler, self.warn, self.observer = options, compiler, warn, observer
        self.budget = SharedBudget()
        self.functions: dict[tuple[CodeType, int], SplitFunction | None] = {}
        self._by_id: dict[int, SplitFunction] = {}  # Hashing a code object is slow.

    def split(self, function: Any) -> SplitFunction | None:
        if type(function) is not FunctionType:
            return None
        known = self._by_id.get(id(function.__code__))
        if known and known.namespace is function.__globals__:
            return known
        if not is_users(function):
            return None
        key = (function.__code__, id(function.__globals__))
        if key not in self.functions:
            if not has_stack_to_compile():
                return None
            with self.observer.compiling():
                anatomy = drivers.dissect(function.__code__, function.__globals__)
                made = SplitFunction(self, anatomy, function.__globals__) if anatomy else None
            if split := self.functions.setdefault(key, made):
                self._by_id[id(split.anatomy.code)] = split
        return self.functions[key]

    def driver(self, callee: Any) -> tuple[Any, SplitFunction | None]:
        """What to call in place of `callee`, and the function that this comes down to."""
        if split := self.split(callee):
            return split.driver(callee), split
        if type(callee) is MethodType and (split := self.split(callee.__func__)):
            return MethodType(split.driver(callee.__func__), callee.__self__), split
        if type(callee) is functools.partial:
            inner, split = self.driver(callee.func)
            return functools.partial(inner, *callee.args, **callee.keywords), split
        if type(callee) is np.vectorize and (split := self.split(callee.pyfunc)):
            names = ("otypes", "excluded", "cache", "signature")
            settings = {name: getattr(callee, name) for name in names}
            return np.vectorize(split.driver(callee.pyfunc), **settings), split
        if isinstance(callee, Wrapper) and callee._has_plain_form:
            # Each level of a recursion must take one frame, as it does in Python.
            if getattr(inner := unwrapped(callee), "__func__", inner) is self._function:
                return self.driver(inner)
        if is_users(type(callee)) and (split := self.split(call := type(callee).__call__)):
            if not isinstance(inspect.getattr_static(type(callee), "__call__"), staticmethod):
                return MethodType(split.driver(call), callee), split
        return self.observer.substitute(callee), None


def _require_none(result: Any) -> None:
    if result is not None:
        raise TypeError(f"__init__() should return None, not '{type(result).__name__}'")


class SplitFunction:
    """All functions that have one code object and one module."""

    def __init__(self, family: Drivers, anatomy: Anatomy, namespace: dict[str, Any]) -> None:
        self.family, self.anatomy, self.namespace = family, anatomy, namespace
        self.options, self.compiled = family.options, family.compiler
        self.observer, self.budget = family.observer, family.budget
        self.constants = Constants(anatomy.tree)
        runs: dict[tuple[ast.stmt, ...], Run] = {}
        self.regions = {
            name: RegionSite(self, position, runs.setdefault(position.run, Run()))
            for name, position in anatomy.positions.items()
        }
        self.calls = {name: CallSite(self, call) for name, call in anatomy.calls.items()}
        self._cells = {name: site.cell for name, site in (self.regions | self.calls).items()}
        self._cells[PROBE] = CellType(self.observer.probe)
        self._switches = {name: CellType(True) for name in anatomy.switches}
        self._direct: CodeType | None = None
        self._direct_cells = {REGION: CellType(None), REFUSED: CellType(None)}
        own, added = anatomy.code.co_freevars, self._cells | self._switches | self._direct_cells
        self._added = tuple(added.values())
        names = [*own, *added]
        # From a function's closure followed by `_added`, it picks the driver's, which is sorted.
        places = sorted(range(len(names)), key=names.__getitem__)
        self._closure = operator.itemgetter(*places) if len(places) > 1 else tuple
        self.code: CodeType | None = None
        self._sites_in_code = self._made = 0
        self._is_stale = True
        # The latest function and its driver. A closure's lasts only while it runs, or recurses.
        self._last: tuple[Callable[[], Any], Callable[[], Any]] | None = None
        self._kept: FunctionType | None = None
        self._is_lasting = "<" not in anatomy.code.co_qualname
        self.handed: weakref.WeakSet[FunctionType] = weakref.WeakSet()  # Libraries hold these.

    def turned_off(self, refusal: CaptureError | None) -> None:
        self._is_stale, live = True, self._live()
        for name, sites in self.anatomy.switches.items():
            if live.isdisjoint(sites):
                self._switches[name].cell_contents = None
        if self.handed and 2 * len(live) <= self._sites_in_code:
            self._renew()
        if refusal:
            self.family.warn(refusal)

    def go_direct(self, site: RegionSite, outlined: Outlined) -> None:
        """Until the region refuses a call. That happens just once, as old drivers may live on."""

        def refused() -> None:
            if self._direct and has_stack_to_compile():
                self._direct = None
                self._renew()

        cells, region = self._direct_cells, site.region
        if cells[REGION].cell_contents or self.observer.probe or not has_stack_to_compile():
            return
        if region:
            cells[REGION].cell_contents, cells[REFUSED].cell_contents = region, refused
            self._direct = direct_driver(self.anatomy, len(site.statements), outlined)
            self._renew()

    def avoid(self, refusal: CaptureError) -> None:
        if first := next(iter(self.regions.values()), None):
            first.avoid(refusal)

    def is_promising(self, is_patient: bool, seen: set[SplitFunction]) -> bool:
        """Whether it, or a function that it has called, has a region or may come to have one."""
        seen.add(self)
        callees = (split for site in self.calls.values() for split in tuple(site.callees))
        return any(site.is_promising(is_patient) for site in self.regions.values()) or any(
            split.is_promising(is_patient, seen) for split in callees if split not in seen
        )

    def driver(self, function: Any) -> Any:
        if self._is_stale:
            self._made = made = self._made + 1
            is_due = not made & (made - 1) and (made >= _RENEWAL_CALLS or not self._live())
            if (is_due or self.code is None) and has_stack_to_compile():
                self._renew()
        if not self._sites_in_code:
            return function
        if (last := self._last) and last[0]() is function and (made_before := last[1]()):
            if made_before.__code__ is self.code and not function.__kwdefaults__:
                if made_before.__defaults__ is function.__defaults__:
                    return made_before
        closure = self._closure((function.__closure__ or ()) + self._added)
        driver = FunctionType(
            self.code,  # type: ignore[arg-type]
            self.namespace,
            function.__name__,
            function.__defaults__,
            closure,
        )
        driver.__kwdefaults__, driver.__qualname__ = function.__kwdefaults__, function.__qualname__
        driver.__dict__ = function.__dict__
        self._last = weakref.ref(function), weakref.ref(driver)
        self._kept = driver if self._is_lasting else None
        return driver

    def _live(self) -> set[str]:
        return {name for name, cell in self._cells.items() if cell.cell_contents is not None}

    def _renew(self) -> None:
        """Leave out the sites that are off, from the next drivers and from those handed out."""
        live = self._live()
        if live or self.handed:
            with self.observer.compiling():
                self.code = code = self._direct or self._driver_code(live)
            for driver in list(self.handed):
                driver.__code__ = code
        self._sites_in_code, self._is_stale = len(live), live != self._live()

    def _driver_code(self, live: set[str]) -> CodeType:
        statements = [
            one for name in live & self.regions.keys() for one in self.regions[name].statements
        ]
        mentioned = self.anatomy.variables.mentioned(list(dict.fromkeys(statements)))
        return drivers.driver(self.anatomy, live, mentioned | {RESULT})


class CallSite:
    """Given what a driver is about to call, it returns what to call instead."""

    def __init__(self, owner: SplitFunction, call: ast.Call) -> None:
        self._owner, self._call, self._family = owner, call, owner.family
        self.cell = CellType(self._family.observer.untimed(self._route))
        self.callees: set[SplitFunction] = set()
        self._calls, self._has_substituted = 0, False
        self._shims: dict[str, FunctionType] = {}

    def _route(self, callee: Any) -> Any:
        owner = self._owner
        if type(callee) is FunctionType and callee.__code__ is owner.anatomy.code:  # A recursion.
            if callee.__globals__ is owner.namespace and self._calls & (self._calls + 1):
                self._calls += 1
                return owner.driver(callee)
        routed, split = self._family.driver(callee)
        if type(callee) is type and callee.__new__ is object.__new__:  # type: ignore[comparison-overlap]
            if split := self._family.split(initialise := callee.__init__):  # type: ignore[misc]
                parts = (object.__new__, _require_none, callee, split.driver(initialise))
                routed = functools.partial(self._in_callers_place(_CONSTRUCT), *parts)
        self._calls = calls = self._calls + 1
        if split:
            self.callees.add(split)
            if isinstance(callee, Wrapper):  # A recursion, which would take more frames without it.
                return routed
        elif self._family.observer.substitute(callee) is not callee:
            return routed
        elif _is_higher_order(callee):
            routed = functools.partial(self._in_callers_place(_FORWARD), self._with_drivers, callee)
        elif not self.callees:
            self._turn_off()
        if not calls & (calls - 1) and calls >= _TRIAL_CALLS and not self._family.observer.probe:
            is_patient = calls < _PATIENT_CALLS
            if not any(split.is_promising(is_patient, set()) for split in tuple(self.callees)):
                self._turn_off()
        return routed

    def _turn_off(self) -> None:
        if has_stack_to_compile():  # Otherwise the callee has not been looked at.
            self.cell.cell_contents = None
            self._owner.turned_off(None)

    def _in_callers_place(self, text: str) -> FunctionType:
        """A function whose frame looks like the caller's, where warnings expect to find that."""
        if text not in self._shims:
            like = self._owner.anatomy.code.replace(co_qualname=BLOCK)  # Tracebacks show only one.
            code = source.compile_definition(parsed(text, self._call)[0], like, ())
            self._shims[text] = FunctionType(code, self._owner.namespace)
        return self._shims[text]

    def _with_drivers(
        self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        def swapped(item: Any) -> Any:
            if (substitute := self._family.observer.substitute(item)) is not item:
                self._has_substituted = True
                return substitute
            if type(item) not in (FunctionType, MethodType, functools.partial):
                return item
            routed, split = self._family.driver(item)
            if not split:
                return item
            self.callees.add(split)
            driver = _function_of(routed)
            if type(driver) is FunctionType and driver.__code__ is split.code:
                split.handed.add(driver)
            return routed

        if not any(keyword in kwargs for keyword in _ELSEWHERE):
            first = next((at for at, item in enumerate(args) if callable(item)), None)
            if first is not None and callee is not min and callee is not max:
                args = (*args[:first], swapped(args[first]), *args[first + 1 :])
            kwargs = {k: swapped(v) if k in _CALLBACKS else v for k, v in kwargs.items()}
        if not (self.callees or self._has_substituted):
            self._turn_off()
        return args, kwargs


def _function_of(callee: Any) -> Any:
    if type(callee) is functools.partial:
        return _function_of(callee.func)
    return callee.__func__ if type(callee) is MethodType else callee


def _is_higher_order(callee: Any) -> bool:
    if type(callee) is MethodType:
        if type(callee.__self__).__module__.partition(".")[0] == "pandas":
            return getattr(callee, "__name__", "") in _PANDAS_METHODS
        callee = type(callee.__self__)
    if type(callee) not in (FunctionType, type(len), type(np.sum)) and not isinstance(callee, type):
        return False
    return f"{callee.__module__}.{callee.__qualname__}".startswith(_HIGHER_ORDER)
