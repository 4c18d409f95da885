"""Finds out where Python would have stopped, after a back end without frame states has failed.

XLA runs on after a failed check, and a GPU has many iterations under way, so neither can say what
the caller's arrays and objects held at the failure. The call is therefore *replayed* from the same
arguments on the CPU back end, which can: see `ir.exits`. Host calls are not made twice. The replay
is given the results that they had the first time.
"""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numfuse.backends.protocol import Executable
from numfuse.ir.changes import store_changes
from numfuse.ir.devices import DeviceArray
from numfuse.ir.exits import Progress, note_progress, take_progress
from numfuse.ir.graph import Graph, Node, Value, emit
from numfuse.ir.rewrite import rewrite
from numfuse.ir.types import Array
from numfuse.ops.effects import HostCall


@dataclass
class _Log:
    """What each host call of one run returned or raised."""

    outcomes: collections.deque[Sequence[Array] | BaseException] = field(
        default_factory=collections.deque
    )
    is_replay: bool = False


_log: ContextVar[_Log | None] = ContextVar("log", default=None)


def _logged(function: Callable[..., Sequence[Array]], *operands: Array) -> Sequence[Array]:
    if (log := _log.get()) is None:
        return function(*operands)
    if log.is_replay:
        outcome = log.outcomes.popleft() if log.outcomes else function(*operands)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome
    try:
        results = function(*operands)
    except BaseException as error:
        log.outcomes.append(error)
        raise
    log.outcomes.append(list(map(np.array, results)))
    return results


def logging_host_calls(graph: Graph) -> Graph:
    """Both runs are to be compiled from this graph."""

    def rule(node: Node) -> Sequence[Value] | None:
        if not isinstance(op := node.op, HostCall):
            return None
        call = HostCall(op.name, functools.partial(_logged, op.function), op.types)
        results = emit(call, node.operands).results
        for old, new in zip(node.results, results, strict=True):
            new.low, new.high = old.low, old.high
        return results

    return rewrite(graph, rule) if any(node.calls_host for node in graph.nodes) else graph


def with_replay(
    executable: Executable, graph: Graph, compile_exact: Callable[[], Executable]
) -> Executable:
    """`graph` is what the executable runs. The exact one is compiled at the first failure."""
    if not any(node.effect for node in graph.nodes):
        return executable
    kinds = tuple({kind for node in graph.walk() if (kind := node.op.raises)})
    exact = functools.cache(compile_exact)

    @functools.wraps(executable, assigned=(), updated=())
    def run(arguments: Sequence[Any]) -> Sequence[Array]:
        before = {at: copy.copy(arguments[at]) for at in graph.writes.values()}
        token = _log.set(log := _Log())
        try:
            return executable(arguments)
        except BaseException as error:
            starts = {at: _on_host(array) for at, array in before.items()}
            for at, start in starts.items():
                _put_back(arguments[at], start)
            if not (isinstance(error, kinds) or (log.outcomes and log.outcomes[-1] is error)):
                raise
            failure = error
        finally:
            _log.reset(token)
        inputs = [starts[at] if at in starts else _on_host(x) for at, x in enumerate(arguments)]
        raise _replayed(exact(), inputs, log) or failure

    return run


def _replayed(exact: Executable, inputs: Sequence[Array], log: _Log) -> BaseException | None:
    """The exception, unless other rounding lets the call through."""
    log.is_replay, token = True, _log.set(log)
    try:
        exact(inputs)
    except BaseException as error:
        if progress := take_progress(error):  # Its arrays may lie in the inputs.
            note_progress(error, Progress(progress.restore, list(map(np.array, progress.arrays))))
        return error
    finally:
        _log.reset(token)
    return None


def _on_host(array: Any) -> Array:
    return np.array(array.to_numpy(), order="C") if isinstance(array, DeviceArray) else array


def _put_back(argument: Any, start: Array) -> None:
    if isinstance(argument, DeviceArray):
        argument.assign(start)
    elif argument.dtype != object:
        store_changes(argument, argument, start)
