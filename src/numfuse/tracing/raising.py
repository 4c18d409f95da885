"""Turns an exception that is raised while capturing into one that is raised at run time."""

from __future__ import annotations

import traceback
from typing import Any

from numfuse.errors import CaptureError
from numfuse.ir.graph import emit, located
from numfuse.ir.location import Location
from numfuse.ir.types import Array
from numfuse.ops import build
from numfuse.ops.effects import Check
from numfuse.tracing.origins import is_user_frame, user_location
from numfuse.tracing.recipes import Run
from numfuse.tracing.templates import REAL_ERROR, Template
from numfuse.tracing.tracers import Opaque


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


def raised_at(error: BaseException) -> Location | None:
    places = [place for place in traceback.walk_tb(error.__traceback__) if is_user_frame(place[0])]
    if not places:
        return user_location()
    frame, line = places[-1]
    return Location(frame.f_code.co_filename, line, frame.f_code.co_name)


def emit_raise(error: BaseException) -> None:
    error, template = as_python_raises(error), Template()
    where = raised_at(error)
    with located(lambda: where):
        recipe = template.of(error)

        def rebuild(*details: Array) -> BaseException:
            made: BaseException = recipe(Run(details))
            return made

        text = error.message if isinstance(error, CaptureError) else next(iter(error.args), "")
        check = Check(type(error), text if isinstance(text, str) else "", rebuild)
        emit(check, [build.constant(False), *template.values])
