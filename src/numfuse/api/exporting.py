"""Captures a function again, for export."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from numfuse.api.stages import optimised
from numfuse.dispatch.options import Options, parameters_of
from numfuse.errors import CaptureError
from numfuse.frontend.boundary.session import Invocation
from numfuse.frontend.boundary.signature import Example, FlatInputs
from numfuse.frontend.containers.growth import Growth
from numfuse.frontend.origins import user_location
from numfuse.frontend.program import capture
from numfuse.frontend.standalone import detach, fixed_arguments, refuse_host_calls
from numfuse.ir.location import Location
from numfuse.ir.standalone import Standalone


def standalone(
    function: Any,
    options: Options,
    named: Sequence[tuple[str, Any]],
    keywords: Sequence[str],
    bound: int,
    embed: bool,
    is_exact: bool = False,
) -> Standalone:
    """The arguments after the first `bound` count as separate C-ordered arrays, as in C.

    With `is_exact`, checks have frame states: see `ir.exits`.
    """
    order = {item.name: at for at, item in enumerate(parameters_of(function))}
    count = len(named) - len(keywords)
    by_keyword = sorted(named[count:], key=lambda pair: order.get(pair[0], len(order)))
    named = [*named[:count], *by_keyword]
    flat = FlatInputs(options.dynamic_arrays(named[:bound]))
    for item in (function, *(item for _, item in named[:bound])):
        flat.visit(item)
    for name, item in named[bound:]:
        # One example may stand for two arguments, with other labels.
        flat.visit(item, Example(options.dynamic_arrays([(name, item)]), is_abstract=True))
    names = [("the function", False), *((name, name in options.static) for name, _ in named)]
    keywords = [name for name, _ in by_keyword]
    call = Invocation(flat, names, keywords, is_export=True, has_snapshots=is_exact)
    with _blaming(function):
        program = capture(call, False, Growth())
        arguments = program.positions_under(range(1 + bound, len(names)))
        refuse_host_calls(program.graph)
        graph, ports = detach(program, flat, arguments, embed)
    return Standalone(
        graph=optimised(graph, options.fast_math, is_exact=is_exact, polls=False),
        parameters=ports,
        results=program.result_names,
        fixed=fixed_arguments(program, flat, arguments),
        doc=inspect.getdoc(function) or "",
        fast_math=options.fast_math,
    )


@contextlib.contextmanager
def _blaming(function: Any) -> Iterator[None]:
    """A refusal that belongs to no line of the function names its first, and not the export's."""
    try:
        yield
    except CaptureError as error:
        inner = inspect.unwrap(getattr(function, "func", function))
        code = getattr(inner, "__code__", None) or getattr(inner.__call__, "__code__", None)
        if code and error.where in (None, user_location()):
            error.where = Location(code.co_filename, code.co_firstlineno, code.co_name)
        raise
