"""Shares the independent parts of a compile between two threads."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from numfuse.backends.codegen.llvm import engine
from numfuse.backends.codegen.llvm.splitting import halves
from numfuse.backends.codegen.llvm.target import Target

_Result = TypeVar("_Result")


def alongside(first: Callable[[], _Result], others: Iterable[Callable[[], object]]) -> _Result:
    """Run `first` here, while a second thread starts on the others. All have ended on return."""
    pending = list(others)[::-1]
    errors: list[Exception] = []

    def work() -> None:
        while True:
            try:
                job = pending.pop()
            except IndexError:
                return
            try:
                job()
            except Exception as error:
                errors.append(error)

    helper = threading.Thread(target=work, name="numfuse compiler")
    with contextlib.suppress(RuntimeError):  # With no thread to be had, this one does them all.
        helper.start()
    try:
        result = first()
        work()
    finally:
        pending.clear()
        if helper.is_alive():
            helper.join()  # So a later `fork` finds no lock of LLVM's held.
    if errors:
        raise errors[0]
    return result


def linkable_code(text: str, target: Target, effort: engine.Effort = engine.Effort.FULL) -> bytes:
    """What `engine.Library` loads. A large module is compiled as two halves at once."""
    first, *rest = [text] if effort is engine.Effort.LEAST else halves(text)
    if not rest:
        return engine.object_code(first, target, effort)
    later: list[bytes] = []
    code = alongside(
        lambda: engine.object_code(first, target, effort),
        [lambda: later.append(engine.object_code(rest[0], target, effort))],
    )
    return engine.paired(code, *later)
