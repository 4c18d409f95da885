"""Turns an exception that is raised while capturing into one that is raised at run time."""

from __future__ import annotations

import functools
import traceback
from dataclasses import replace
from typing import Any

from numfuse.errors import CaptureError
from numfuse.frontend.origins import is_user_frame, user_location
from numfuse.frontend.trace import current
from numfuse.frontend.values import structures
from numfuse.frontend.values.deconstruction import REAL_ERROR, Deconstructor, context_of
from numfuse.frontend.values.reconstruction import Run
from numfuse.frontend.values.tracers import NOTHING, Opaque
from numfuse.ir.graph import emit, located
from numfuse.ir.location import Location, blame
from numfuse.ir.types import Array
from numfuse.ops import build
from numfuse.ops.effects import Check


def proxy(kind: type[BaseException], real: Any) -> BaseException:
    """An exception that Python can raise and catch while capturing, for a run-time one."""
    made = kind.__new__(kind)
    vars(made)[REAL_ERROR] = real
    return made


def proxied(error: BaseException) -> Opaque | None:
    real = vars(error).get(REAL_ERROR)
    return real if isinstance(real, Opaque) else None


def as_python_raises(error: BaseException) -> BaseException:
    """Rewriting moves locals into cells, where Python reports an unset one differently."""
    if type(error) is NameError and "free variable" in str(error):
        name = str(error).split("'")[1]
        local = UnboundLocalError(f"cannot access local variable {name!r}, which has no value")
        return local.with_traceback(error.__traceback__)
    return error


def _passed_through(error: BaseException) -> list[Location]:
    """The user's lines in a traceback, outermost first."""
    return [
        Location(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_user_frame(frame)
    ]


def raised_at(error: BaseException) -> Location | None:
    places = _passed_through(error)
    return places[-1] if places else user_location()


def is_constant(error: BaseException | None) -> bool:
    """Whether it, and all that it is chained to, would be the same in every run."""
    if error is None:
        return True
    held = (*error.args, *(item for item in vars(error).values() if item is not NOTHING))
    is_plain = all(map(structures.is_key, held))
    return is_plain and is_constant(error.__cause__) and is_constant(context_of(error))


def in_context(check: Check, handled: BaseException) -> Check:
    """For a check in an `except` block."""
    known = handled if is_constant(handled) else proxy(type(handled), NOTHING)
    context = Deconstructor().of(known)

    def make(*details: Array) -> BaseException:
        made = check.error(*details)
        made.__context__ = context(Run(()))
        return made

    return replace(check, build=make)


def emit_raise(error: BaseException) -> None:
    error, deconstructor = as_python_raises(error), Deconstructor()
    where, inner = raised_at(error), list[Location]()
    if not current().scope.parent and (places := _passed_through(error)):
        where, *inner = places  # It is raised in every run, and its traceback is whole.
    with located(lambda: where):
        rebuild = deconstructor.of(error)

        def make(*details: Array) -> BaseException:
            made: BaseException = rebuild(Run(details))
            return functools.reduce(blame, reversed(inner), made)

        text = error.message if isinstance(error, CaptureError) else next(iter(error.args), "")
        check = Check(type(error), text if isinstance(text, str) else "", make)
        emit(check, [build.constant(False), *deconstructor.values])
