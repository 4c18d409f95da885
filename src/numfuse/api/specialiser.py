"""A function's cache of specialisations: how one is found, captured and compiled."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from numfuse.api.placing import on_mesh
from numfuse.api.stages import Specialisation
from numfuse.backends import registry
from numfuse.backends.forking import no_fork
from numfuse.backends.protocol import Executable, Striding
from numfuse.dispatch.breaks.payoff import TooSmall
from numfuse.dispatch.misses import Policy
from numfuse.dispatch.options import Options, positional_names
from numfuse.dispatch.progress import announcing
from numfuse.dispatch.replay import Replay
from numfuse.dispatch.stored.captures import Verdict, capture
from numfuse.dispatch.widening import Widener
from numfuse.errors import CaptureError
from numfuse.frontend.boundary.guards import Guards
from numfuse.frontend.boundary.misses import Miss, refusal_for
from numfuse.frontend.boundary.session import Invocation
from numfuse.frontend.boundary.signature import Example, FlatInputs, Wrapper
from numfuse.frontend.containers.growth import Growth
from numfuse.frontend.frame_stack import with_stack_room
from numfuse.frontend.garbage import collector_paused
from numfuse.frontend.program import Program
from numfuse.passes.runner import is_verifying
from numfuse.reports.recompiles import History

Code: TypeAlias = tuple[Specialisation, Executable, FlatInputs]


class Specialiser(Wrapper):
    def __init__(self, function: Callable[..., Any], options: Options, policy: Policy) -> None:
        self._function, self._options, self._policy = function, options, policy
        self._has_plain_form = not isinstance(function, Wrapper) or function._has_plain_form
        self._names, self._rest = positional_names(function)
        self._cache: dict[Hashable, list[Specialisation]] = {}
        self._whole_graphs: dict[Hashable, list[Specialisation]] = {}  # No call may use these.
        self._growth = Growth()
        self._widener = Widener()
        self._lock = threading.RLock()
        self._compiles = 0
        self._history = History()

    def _may_fall_back(self, flat: FlatInputs) -> bool:
        return self._has_plain_form and self._policy.may_miss(flat)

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
            if not (is_exact and width(stages)) and stages.program.matches(flat):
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
        if stages := self._cached(key, flat, may_break, is_exact):  # A thread may have made it.
            return stages, key, flat
        options = self._options
        names = [(name, name in options.static) for name, _ in self._named(args, kwargs)]
        is_lenient = not options.strict and self._may_fall_back(flat)
        call = Invocation(
            flat,
            [("the function", False), *names],
            tuple(kwargs),
            may_miss=may_break and is_lenient,
            budget=self._policy.budget,
            is_host=registry.is_host(options.backend),
            takes_views=isinstance(options.backend, Striding),
        )
        is_first = call.may_miss and not is_exact and not self._cache.get(key)  # None is widened.
        verdict = Verdict(is_first and (type(self._policy).__name__, options.debug_nans))
        with self._missing(flat, Guards(), may_break):
            program = self._capture(key, call, verdict, may_widen=is_call and not is_exact)
        replay = Replay.of(program) if is_lenient and program.resident is None else None
        is_promotion = is_call and is_exact  # The policy has seen the wider program.
        if call.may_miss:
            self._admit(program, replay, flat, is_promotion, verdict)
        if not is_promotion:
            self._policy.note(program)
        if program.resident is not None:
            options = on_mesh(options, program, flat.items)
        stages = Specialisation(program, options)
        stages.replay = replay
        # A call makes more checks, at which it may have to break the graph.
        cache = self._whole_graphs if is_lenient and not may_break else self._cache
        cache[key] = sorted([stages, *cache.get(key, ())], key=width)
        return stages, key, flat

    def _capture(
        self, key: Hashable, call: Invocation, verdict: Verdict, may_widen: bool
    ) -> Program:
        def attempt() -> Program:
            # A widened capture that comes to nothing is not held against the function.
            spare = dataclasses.replace(call.budget, dear_calls={})
            asked = dataclasses.replace(call, budget=spare) if call.flat.widening else call
            return capture(asked, self._options.strict, self._growth, verdict)

        kept = self._cache.get(key, []) if may_widen else []
        earlier = [stages.program for stages in kept if stages.executable]
        is_host = registry.is_host(self._options.backend)
        return self._widener.capture(key, call.flat, earlier, attempt, is_host)

    def _admit(
        self,
        program: Program,
        replay: Replay | None,
        flat: FlatInputs,
        is_promotion: bool,
        verdict: Verdict,
    ) -> None:
        """Raises a miss if Python should run the call. That holds for these sizes alone."""
        pinned = program.guards.extents.pinned(flat.items)
        try:
            with self._missing(flat, dataclasses.replace(program.guards, extents=pinned)):
                if not is_promotion:
                    self._policy.admit(program, flat)
                if replay:
                    replay.admit(flat)
        except Miss as miss:
            self._policy.budget.waste(program.decisions)
            if verdict.store and type(miss.refusal) is TooSmall:
                verdict.store(miss)
            raise

    def _discard(self, key: Hashable, stages: Specialisation) -> None:
        self._cache[key] = [one for one in self._cache[key] if one is not stages]

    @with_stack_room
    def _compile(
        self,
        key: Hashable,
        flat: FlatInputs,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        is_exact: bool = False,
    ) -> Code | CaptureError:
        with no_fork(), self._lock, collector_paused(collects=True), announcing(self._function):
            if refusal := self._policy.recall(key, flat):  # Another thread has just met it.
                return refusal
            try:
                while True:
                    stages, _, flat = self._specialise(args, kwargs, is_exact=is_exact)
                    with self._missing(flat, stages.program.guards):
                        is_new = stages.executable is None
                        if is_new and width(stages) and not _try_compile(stages):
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
    def _promote(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Code | None:
        """Static code for a shape that has proved hot. Without it, the wider code serves on."""
        with no_fork(), self._lock, collector_paused(collects=True), announcing(self._function):
            try:
                stages, key, flat = self._specialise(args, kwargs, is_exact=True)
            except Exception:
                return None
            is_new = stages.executable is None
            if not _try_compile(stages):
                self._discard(key, stages)
                return None
            if is_new:
                self._compiles += 1
                self._history.note_promotion()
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
            if _must_raise(error):
                raise
            raise Miss(refusal_for(error), guards) from None


def _must_raise(error: Exception) -> bool:
    """Under `NUMFUSE_VERIFY`, a fault of the compiler's is never passed over."""
    return is_verifying() and not isinstance(error, CaptureError | RecursionError)


def _try_compile(stages: Specialisation) -> bool:
    """Whether it compiles. This is for code that other code can stand in for."""
    try:
        stages.compile()
    except Exception as error:
        if _must_raise(error):
            raise
        return False
    return True


def width(stages: Specialisation) -> int:
    """How many sizes and numbers it has widened. Narrower code is faster, and is tried first."""
    return stages.program.guards.extents.width
