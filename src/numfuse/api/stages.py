"""A captured function on its way to native code."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

from numfuse.api.options import Options
from numfuse.api.tracebacks import hide_internals
from numfuse.backends.protocol import Caching, Executable
from numfuse.capture.program import Program
from numfuse.capture.signature import Walk
from numfuse.ir.graph import Graph
from numfuse.ir.printer import to_text
from numfuse.passes.pipeline import optimise
from numfuse.transforms.inlining import inline_calls


class Specialisation:
    """A function for one signature. Each stage is made when it is first needed."""

    def __init__(self, program: Program, options: Options) -> None:
        self.program = program
        self.options = options
        self._optimised: Graph | None = None
        self.executable: Executable | None = None
        self.hits = 0  # Those that Python has served.
        self.table: object = None  # See `shortcuts`.

    @property
    def optimised(self) -> Graph:
        if self._optimised is None:
            inlined = inline_calls(self.program.graph, keep_barriers=True)
            self._optimised = inline_calls(optimise(inlined, self.options.fast_math))
        return self._optimised

    def compile(self) -> Executable:
        if self.executable is None:
            with _collector_paused():
                self.executable = self._compiled()
        return self.executable

    def _compiled(self) -> Executable:
        backend = self.options.backend
        if isinstance(backend, Caching):
            settings = f"fast_math={self.options.fast_math}"
            return backend.compile_captured(self.program.graph, lambda: self.optimised, settings)
        return backend.compile(self.optimised)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A compile makes many objects that all stay alive, and each collection would visit them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Lowered:
    """What `fast.lower(...)` returns."""

    __module__ = "numfuse"

    def __init__(
        self, stages: Specialisation, key: object, walk: Callable[..., tuple[object, Walk]]
    ) -> None:
        self._stages = stages
        self._key = key
        self._walk = walk

    def as_text(self, stage: str = "optimized") -> str:
        """The program at "graph" or "optimized", or on the CPU at "loops", "llvm" or "asm"."""
        if stage == "graph":
            return to_text(self._stages.program.graph)
        if stage == "optimized":
            return to_text(self._stages.optimised)
        return self._stages.options.backend.as_text(self._stages.optimised, stage)

    def compile(self) -> Callable[..., Any]:
        """A function for exactly these types, which raises TypeError rather than recompile."""
        return functools.partial(self._run, self._stages.compile())

    def _run(self, executable: Executable, /, *args: Any, **kwargs: Any) -> Any:
        try:
            key, walk = self._walk(args, kwargs)
            if key != self._key or not self._stages.program.matches(walk):
                raise TypeError(
                    "this function was compiled for other arguments: their shapes, dtypes, "
                    "layouts, overlaps and static values, and the globals, must be the same"
                )
            return self._stages.program.run(executable, walk.items)
        except BaseException as error:
            hide_internals(error)
            raise
