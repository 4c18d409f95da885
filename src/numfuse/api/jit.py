"""A compiled function, and its cache of specialisations."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import dataclasses
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, Self, TypeAlias, TypeVar, cast

import numpy as np

from numfuse import libraries  # noqa: F401  (It fills the tables of lowerings.)
from numfuse.api import pickling
from numfuse.api.exporting import standalone
from numfuse.api.placing import on_mesh
from numfuse.api.stages import Lowered, Specialisation
from numfuse.api.tracebacks import hide_internals
from numfuse.backends import registry
from numfuse.backends.forking import no_fork
from numfuse.backends.protocol import Caching, Executable, Striding
from numfuse.dispatch import error_modes
from numfuse.dispatch.fallback import Fallback
from numfuse.dispatch.misses import Policy
from numfuse.dispatch.options import Options, positional_names
from numfuse.dispatch.progress import announcing
from numfuse.dispatch.replay import Replay, Undone
from numfuse.dispatch.settings import is_disabled
from numfuse.dispatch.stored.captures import capture
from numfuse.dispatch.widening import Widener
from numfuse.errors import CaptureError
from numfuse.frontend.boundary.guards import Guards
from numfuse.frontend.boundary.misses import Failure, Miss, refusal_for
from numfuse.frontend.boundary.preconditions import Unforeseen
from numfuse.frontend.boundary.session import Invocation
from numfuse.frontend.boundary.signature import Example, FlatInputs, Wrapper
from numfuse.frontend.containers.growth import Growth
from numfuse.frontend.frame_stack import with_stack_room
from numfuse.frontend.garbage import collector_paused
from numfuse.frontend.origins import defined_at
from numfuse.frontend.program import Program
from numfuse.frontend.trace import active
from numfuse.passes.runner import is_verifying
from numfuse.reports.recompiles import History
from numfuse.reports.subject import Subject

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Code: TypeAlias = tuple[Specialisation, Executable, FlatInputs]
# A specialisation gets a guard program at this hit, so one that is hardly used never waits for it.
_HITS_FOR_GUARD_PROGRAM = 3
_MOST_GUARD_PROGRAMS = 8  # They are tried in turn.
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NEEDS_WHOLE_GRAPH = (
    "note: `lower` needs one whole graph. A call would break the graph here: see `explain`"
)


class CacheInfo(NamedTuple):
    compiles: int
    hits: int


class Jitted(Wrapper, Generic[_Parameters, _Result]):
    """A function that compiles itself for each signature that it is called with."""

    __module__ = "numfuse"

    def __init__(
        self,
        function: Callable[_Parameters, _Result],
        options: Options,
        policy: Policy | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        if inspect.isfunction(function) and function.__code__.co_flags & _SUSPENDS:
            # By these, `inspect` tells a generator function or a coroutine function.
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                setattr(self, name, getattr(function, name))
        self._function = function
        self._options = options
        self._names, self._rest = positional_names(function)
        self._cache: dict[Hashable, list[Specialisation]] = {}
        self._whole_graphs: dict[Hashable, list[Specialisation]] = {}  # No call may use these.
        self._growth = Growth()
        self._widener = Widener()
        self._lock = threading.RLock()
        self._compiles = 0
        self._history = History()
        self._hits = ctypes.c_int64()  # Those that guard programs have served.
        # The others, by thread, since `+= 1` is not atomic.
        self._python_hits: dict[int, int] = collections.defaultdict(int)
        self._offered: list[Specialisation] = []  # To native code, the latest first.
        self._guard_programs: tuple[object, ...] = ()
        self._policy = policy or Fallback(function, options, Jitted)
        self._has_plain_form = not isinstance(function, Wrapper) or function._has_plain_form

    def __call__(self, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        result: _Result
        if trace := active():
            result = trace.call(self._function, *args, **kwargs)
            return result
        if is_disabled():
            result = self._function(*args, **kwargs)
            return result
        try:
            found = self._policy.expected(args, kwargs) or self._find(args, kwargs)
            while not isinstance(found, CaptureError):
                stages, executable, flat = found
                try:
                    result = _run(stages, executable, flat)
                    return result
                except Undone as undone:
                    refusal = undone.refusal
                except Unforeseen:
                    refusal = None
                if refusal:
                    self._withdraw(stages, refusal)
                found = refusal or self._compile(*self._flatten(args, kwargs), args, kwargs, True)
            result = self._policy.run(found, args, kwargs)
            return result
        except BaseException as error:
            hide_internals(error)
            raise

    # Once a guard program exists, `__call__` is native for the whole class, and uses these.
    _call = __call__

    @staticmethod
    def _raised(error: BaseException) -> bool:
        hide_internals(error)
        return isinstance(error, Undone | Unforeseen)

    def _may_fall_back(self, flat: FlatInputs) -> bool:
        return self._has_plain_form and self._policy.may_miss(flat)

    def _find(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> _Code | CaptureError:
        """The code for this call, or the reason why Python has to run it."""
        try:
            key, flat = self._flatten(args, kwargs)
            stages = self._cached(key, flat)
        except Exception as error:  # An argument may be anything, and nested to any depth.
            is_whole = self._options.strict or self._options.dynamic
            if is_whole or not self._may_fall_back(FlatInputs()):
                raise
            return refusal_for(error)
        if not error_modes.are_quiet() and self._may_fall_back(flat):
            return error_modes.refusal()
        if not (stages and stages.executable):
            if not (refusal := self._policy.known(key, flat, args)):
                return self._compile(key, flat, args, kwargs)
            if not kwargs:
                self._offer_bypass(args)
            return refusal
        if _width(stages) and self._widener.hot_shapes(stages.program).is_hot(flat):
            if code := self._promote(args, kwargs):
                return code
        self._python_hits[threading.get_ident()] += 1
        self._offer_guard_program(stages, flat, len(args), tuple(kwargs))
        return stages, stages.executable, flat

    @with_stack_room
    def _compile(
        self,
        key: Hashable,
        flat: FlatInputs,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        is_exact: bool = False,
    ) -> _Code | CaptureError:
        with no_fork(), self._lock, collector_paused(collects=True), announcing(self._function):
            if refusal := self._policy.recall(key, flat):  # Another thread has just met it.
                return refusal
            try:
                while True:
                    stages, _, flat = self._specialise(args, kwargs, is_exact=is_exact)
                    with self._missing(flat, stages.program.guards):
                        is_new = stages.executable is None
                        if is_new and _width(stages) and not _compiles(stages):
                            self._discard(key, stages)
                            self._widener.narrow(key)
                            continue
                        if is_new:
                            self._compiles += 1
                            self._history.note(stages.program, flat, kwargs)
                        return stages, stages.compile(), flat
            except Miss as miss:
                self._policy.remember(key, miss)
                return miss.refusal

    @with_stack_room
    def _promote(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> _Code | None:
        """Static code for a shape that has proved hot. Without it, the wider code serves on."""
        with no_fork(), self._lock, collector_paused(collects=True), announcing(self._function):
            try:
                stages, key, flat = self._specialise(args, kwargs, is_exact=True)
            except Exception:
                return None
            is_new = stages.executable is None
            if not _compiles(stages):
                self._discard(key, stages)
                return None
            if is_new:
                self._compiles += 1
                self._history.note_promotion()
            stages.hits = (
                _HITS_FOR_GUARD_PROGRAM - 1
            )  # Or else the wider code would take its calls.
            self._offer_guard_program(stages, flat, len(args), tuple(kwargs))
            return stages, stages.compile(), flat

    @contextlib.contextmanager
    def _missing(self, flat: FlatInputs, guards: Guards, is_call: bool = True) -> Iterator[None]:
        """Where Python may run the call, a refusal or a fault of the compiler's is a miss."""
        try:
            yield
        except (Miss, Warning):
            raise
        except Exception as error:
            if not is_call or self._options.strict or not self._may_fall_back(flat):
                raise
            if is_verifying() and not isinstance(error, CaptureError | RecursionError):
                raise
            raise Miss(refusal_for(error), guards) from None

    def _withdraw(self, stages: Specialisation, refusal: CaptureError) -> None:
        """After a replay. The policy sees the next call, or all of them if replays are too many."""
        hits, thread = self._python_hits, threading.get_ident()
        hits[thread] = max(hits[thread] - 1, 0)
        self._offer([one for one in self._offered if one is not stages])
        if stages.replay and not stages.replay.still_pays(self.cache_info().hits):
            for key, kept in self._cache.copy().items():
                if stages in kept:
                    self._policy.remember(key, Miss(refusal, stages.program.guards))
                    self._discard(key, stages)

    def _offer_guard_program(
        self, stages: Specialisation, flat: FlatInputs, positional: int, keywords: tuple[str, ...]
    ) -> None:
        """Let native code try the next calls that are like this one."""
        stages.hits = hits = stages.hits + 1
        if hits == _HITS_FOR_GUARD_PROGRAM and isinstance(stages.options.backend, Caching):
            from numfuse.dispatch.native_calls import assemble  # It loads LLVM.

            faults = () if self._options.strict else (Exception,)  # Python can check the guards.
            with no_fork(), np.errstate(all="ignore"), contextlib.suppress(*faults):
                hot_shapes = self._widener.hot_shapes(stages.program) if _width(stages) else None
                countdown = hot_shapes.countdown if hot_shapes else None
                call = (flat, positional, keywords, self._hits, stages.replay, countdown)
                stages.guard_program = assemble(stages.program, stages.executable, *call)
                if stages.guard_program:
                    _call_natively()
        if stages.guard_program:
            self._offer([stages, *(one for one in self._offered if one is not stages)])

    def _offer(self, latest: list[Specialisation]) -> None:
        self._offered = offered = latest[:_MOST_GUARD_PROGRAMS]
        self._guard_programs = tuple(one.guard_program for one in sorted(offered, key=_width))

    def _offer_bypass(self, args: tuple[Any, ...]) -> None:
        if (choose := self._policy.bypass()) and isinstance(self._options.backend, Caching):
            from numfuse.dispatch.native_calls import assemble_bypass

            with no_fork(), np.errstate(all="ignore"), contextlib.suppress(Exception):
                self._guard_programs = (assemble_bypass(choose, args),)
                _call_natively()

    def __deepcopy__(self, memo: object = None) -> Self:
        return self  # As for a function.

    __copy__ = __deepcopy__

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if it took its function's, as a decorator does. Otherwise it compiles afresh."""
        remake, function = self._maker()
        if pickling.named(self.__module__, getattr(self, "__qualname__", "")) is self:
            return pickling.reduce_decorated(self, remake)
        return remake, (function,)

    def _maker(self) -> tuple[Callable[[Any], Any], Any]:
        return functools.partial(_unpickled, options=self._options), self._function

    @functools.cached_property
    def _twin(self) -> FunctionType:
        return pickling.twin_of(self._function)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __repr__(self) -> str:
        return f"numfuse.jit({self._function!r})"

    def cache_info(self) -> CacheInfo:
        """How many calls had to compile, and how many found their code ready."""
        return CacheInfo(self._compiles, self._hits.value + sum(self._python_hits.copy().values()))

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        """Capture for these arguments, which may be `ArraySpec`s, without running anything."""
        return self._lower(args, kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """What is fused, unrolled, copied and left to Python, and why it has recompiled."""
        from numfuse.reports.explanation import explain

        refusal = self._refusal(args, kwargs)
        if refusal and (text := self._explain_breaks(refusal)):
            return text
        lowered = self._lower(args, kwargs, is_exact=False)
        with no_fork(), self._lock:
            is_new = lowered._stages.executable is None
            cause = self._history.cause(lowered._stages.program, lowered._call, kwargs)
            pending = cause if is_new else None
            return explain(lowered._subject(), self._history, pending, self._fallback.refusal)

    @property
    def _fallback(self) -> Fallback:
        """The policy, in any function that a user can hold."""
        assert isinstance(self._policy, Fallback)
        return self._policy

    def _refusal(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> CaptureError | None:
        """Why a call like this would not be one graph. Nothing is run."""
        try:
            with no_fork(), self._lock:
                self._specialise(args, kwargs, is_call=False, may_break=True)
        except Miss as miss:
            return miss.refusal
        except BaseException as error:
            hide_internals(error)
            raise
        return None

    def _explain_breaks(self, refusal: CaptureError) -> str | None:
        """None if capture met an exception which, for all that calls have shown, is their own."""
        from numfuse.dispatch.breaks.surveying import survey
        from numfuse.reports.explanation import explain_breaks

        policy = self._fallback
        if isinstance(refusal, Failure) and not isinstance(policy.refusal, Failure):
            return None
        found, regions = survey([policy.drivers], refusal, defined_at(self._function))
        with no_fork():
            subjects = [cast("Jitted[..., Any]", region)._subjects() for region in regions]
            name = getattr(self, "__name__", "main")
            return explain_breaks(name, found, subjects, policy.refusal is not None)

    def _subjects(self) -> list[Subject]:
        """One for each specialisation that has been compiled, the newest first."""
        with self._lock:
            made = [stages for alike in self._cache.values() for stages in alike[::-1]]
            return [stages.subject() for stages in made[::-1] if stages.executable]

    def _with(self, **changes: Any) -> Jitted[..., Any]:
        """The same function, with some of `jit`'s options changed."""
        keywords = {**self._options.keywords(), **changes}
        return Jitted(self._function, Options.checked(self._function, **keywords))

    @with_stack_room
    def _lower(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        bound: int = 0,
        is_exact: bool = True,
    ) -> Lowered:
        """In an export, the first `bound` arguments count as captured."""
        try:
            with no_fork(), self._lock:
                stages, key, flat = self._specialise(args, kwargs, is_call=False, is_exact=is_exact)
            named = self._named(args, kwargs)
            export = (self._function, self._options, named, tuple(kwargs), bound)
            return Lowered(stages, key, self._flatten, functools.partial(standalone, *export), flat)
        except BaseException as error:
            if isinstance(error, CaptureError) and not self._options.strict:
                if self._may_fall_back(FlatInputs()):
                    error.add_note(_NEEDS_WHOLE_GRAPH)
            hide_internals(error)
            raise

    def _named(self, args: Iterable[Any], kwargs: Mapping[str, Any]) -> list[tuple[str, Any]]:
        names = itertools.chain(self._names, itertools.repeat(self._rest))
        return [*zip(names, args, strict=False), *kwargs.items()]

    def _flatten(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], is_call: bool = True
    ) -> tuple[Hashable, FlatInputs]:
        options = self._options
        dynamic = options.dynamic_arrays(self._named(args, kwargs)) if options.dynamic else None
        flat, example = FlatInputs(dynamic), None if is_call else Example(dynamic)
        flat.visit(self._function)
        for item in (*args, *kwargs.values()):
            flat.visit(item, example)
        return (*flat.guard_keys, *kwargs, flat.revision), flat

    def _cached(
        self, key: Hashable, flat: FlatInputs, may_break: bool = True, is_exact: bool = False
    ) -> Specialisation | None:
        whole_graphs = [] if may_break else self._whole_graphs.get(key, [])
        for stages in self._cache.get(key, []) + whole_graphs:
            if not (is_exact and _width(stages)) and stages.program.matches(flat):
                return stages
        return None

    def _specialise(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        is_call: bool = True,
        may_break: bool = False,
        is_exact: bool = False,
    ) -> tuple[Specialisation, Hashable, FlatInputs]:
        """Outside a call, it is captured as one whole graph unless it `may_break`.

        With `is_exact`, it is for these very sizes and numbers.
        """
        may_break |= is_call
        key, flat = self._flatten(args, kwargs, is_call)
        if stages := self._cached(
            key, flat, may_break, is_exact
        ):  # A thread may have just made it.
            return stages, key, flat
        options, budget = self._options, self._policy.budget
        names = [(name, name in options.static) for name, _ in self._named(args, kwargs)]
        is_lenient = not options.strict and self._may_fall_back(flat)
        may_miss = may_break and is_lenient

        def attempt() -> Program:
            spent = (
                dataclasses.replace(budget, dear_calls={}) if flat.widening else budget
            )  # It may come to nothing.
            labels = [("the function", False), *names]
            takes_views = isinstance(options.backend, Striding)
            call = Invocation(
                flat,
                labels,
                tuple(kwargs),
                may_miss=may_miss,
                budget=spent,
                takes_views=takes_views,
            )
            return capture(call, options.strict, set(), self._growth)

        kept = self._cache.get(key, []) if is_call and not is_exact else []
        earlier = [stages.program for stages in kept if stages.executable]
        with self._missing(flat, Guards(), may_break):
            is_host = registry.is_host(options.backend)
            program = self._widener.capture(key, flat, earlier, attempt, is_host)
        replay = Replay.of(program) if is_lenient and program.resident is None else None
        is_promotion = is_call and is_exact  # The policy has admitted the wider program.
        if may_miss:
            pinned = program.guards.extents.pinned(flat.items)  # Other sizes may pay.
            try:
                with self._missing(flat, dataclasses.replace(program.guards, extents=pinned)):
                    if not is_promotion:
                        self._policy.admit(program, flat)
                    if replay:
                        replay.admit(flat)
            except Miss:
                budget.waste(program.decisions)
                raise
        if not is_promotion:
            self._policy.note(program)
        if program.resident is not None:
            options = on_mesh(options, program, flat.items)
        stages = Specialisation(program, options)
        stages.replay = replay
        # A call makes more checks, at which it may have to break the graph.
        cache = self._whole_graphs if is_lenient and not may_break else self._cache
        cache[key] = sorted([stages, *cache.get(key, ())], key=_width)
        return stages, key, flat

    def _discard(self, key: Hashable, stages: Specialisation) -> None:
        self._cache[key] = [one for one in self._cache[key] if one is not stages]


def _call_natively() -> None:
    from numfuse.dispatch.native import machine

    if isinstance(Jitted.__call__, FunctionType):
        Jitted.__call__ = machine.method(Jitted)  # type: ignore[method-assign]


def _run(stages: Specialisation, executable: Executable, flat: FlatInputs) -> Any:
    if not error_modes.are_quiet():
        return error_modes.run_checked(stages.program, executable, flat)
    if stages.replay:
        return stages.replay.run(executable, flat)
    return stages.program.run(executable, flat.items)


def _unpickled(function: Any, options: Options) -> Jitted[..., Any]:
    return Jitted(function, options)


def _compiles(stages: Specialisation) -> bool:
    """For code that other code can stand in for."""
    try:
        stages.compile()
    except Exception as error:
        if is_verifying() and not isinstance(error, CaptureError | RecursionError):
            raise
        return False
    return True


def _width(stages: Specialisation) -> int:
    """Narrower code is faster, so it is tried first."""
    return stages.program.guards.extents.width


class _Method(functools.partial[Any], Wrapper):
    """A compiled method, bound to its object. As a `partial`, it is made and called natively."""

    def _compiled(self) -> Jitted[..., Any]:
        return cast("Jitted[..., Any]", self.func)

    @property
    def _instance(self) -> object:
        return self.args[0]

    @property
    def _function(self) -> MethodType:
        return MethodType(self._compiled()._function, self._instance)

    def cache_info(self) -> CacheInfo:
        return self._compiled().cache_info()

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        return self._compiled()._lower((self._instance, *args), kwargs, 1)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        return self._compiled().explain(self._instance, *args, **kwargs)
