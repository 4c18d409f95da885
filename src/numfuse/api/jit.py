"""A compiled function: what happens when it is called, inspected or pickled."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, Self, TypeVar, cast

import numpy as np

from numfuse import libraries  # noqa: F401  (It fills the tables of lowerings.)
from numfuse.api import pickling
from numfuse.api.exporting import standalone
from numfuse.api.specialiser import Code, Specialiser, width
from numfuse.api.stages import Lowered, Specialisation
from numfuse.api.tracebacks import hide_internals
from numfuse.backends.forking import no_fork
from numfuse.backends.protocol import Caching, Executable
from numfuse.dispatch import error_modes
from numfuse.dispatch.fallback import Fallback
from numfuse.dispatch.misses import Policy
from numfuse.dispatch.options import Options
from numfuse.dispatch.replay import Undone
from numfuse.dispatch.settings import is_disabled
from numfuse.errors import CaptureError
from numfuse.frontend.boundary.misses import Failure, Miss, refusal_for
from numfuse.frontend.boundary.preconditions import Unforeseen
from numfuse.frontend.boundary.signature import FlatInputs, Wrapper
from numfuse.frontend.frame_stack import with_stack_room
from numfuse.frontend.origins import defined_at
from numfuse.frontend.trace import active
from numfuse.reports.subject import Subject

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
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


class Jitted(Specialiser, Generic[_Parameters, _Result]):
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
        super().__init__(function, options, policy or Fallback(function, options, Jitted))
        self._hits = ctypes.c_int64()  # Those that guard programs have served.
        # The others, by thread, since `+= 1` is not atomic.
        self._python_hits: dict[int, int] = collections.defaultdict(int)
        self._offered: list[Specialisation] = []  # To native code, the latest first.
        self._guard_programs: tuple[object, ...] = ()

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

    def _find(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Code | CaptureError:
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
        if width(stages) and self._widener.hot_shapes(stages.program).is_hot(flat):
            if code := self._promote(args, kwargs):
                static, _, flat = code
                static.hits = _HITS_FOR_GUARD_PROGRAM - 1  # Or the wider code would take its calls.
                self._offer_guard_program(static, flat, len(args), tuple(kwargs))
                return code
        self._python_hits[threading.get_ident()] += 1
        self._offer_guard_program(stages, flat, len(args), tuple(kwargs))
        return stages, stages.executable, flat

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
                hot_shapes = self._widener.hot_shapes(stages.program) if width(stages) else None
                countdown = hot_shapes.countdown if hot_shapes else None
                call = (flat, positional, keywords, self._hits, stages.replay, countdown)
                stages.guard_program = assemble(stages.program, stages.executable, *call)
                if stages.guard_program:
                    _call_natively()
        if stages.guard_program:
            self._offer([stages, *(one for one in self._offered if one is not stages)])

    def _offer(self, latest: list[Specialisation]) -> None:
        self._offered = offered = latest[:_MOST_GUARD_PROGRAMS]
        self._guard_programs = tuple(one.guard_program for one in sorted(offered, key=width))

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
