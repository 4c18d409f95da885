"""A captured function on its way to native code."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from numfuse.api.devices import with_transfers
from numfuse.api.replay import logging_host_calls, with_replay
from numfuse.api.tracebacks import hide_internals
from numfuse.backends import registry
from numfuse.backends.forking import no_fork
from numfuse.backends.protocol import Backend, Caching, Executable, Unwinding
from numfuse.dispatch import error_modes
from numfuse.dispatch.options import Options
from numfuse.dispatch.replay import Replay
from numfuse.frontend.boundary.signature import FlatInputs
from numfuse.frontend.garbage import collector_paused
from numfuse.frontend.program import Program
from numfuse.ir.graph import Graph
from numfuse.ir.printer import to_text
from numfuse.ir.standalone import Standalone
from numfuse.passes.exits import attach_frame_states, drop_snapshots
from numfuse.passes.pipeline import optimisations, run_graph_passes
from numfuse.passes.runner import Pass, dump_directory
from numfuse.reports.subject import Subject
from numfuse.transforms.inlining import inline_calls
from numfuse.transforms.partitioning.unmapping import without_mesh
from numfuse.transforms.partitioning.variation import settle

if TYPE_CHECKING:
    from numfuse.reports.costs import CostAnalysis


@np.errstate(all="ignore")
def optimised(
    graph: Graph,
    fast_math: bool,
    keep_mesh: bool = False,
    is_exact: bool = False,
    polls: bool = True,
) -> Graph:
    """With `is_exact`, exits have frame states, and a call that fails stops where Python would.

    Unless the code `polls` for Ctrl-C, loops are no exits.
    """
    passes: list[Pass[Graph]] = [
        ("inline", lambda graph: inline_calls(graph, keep_barriers=True)),
        ("settle", lambda graph: settle(graph if is_exact else drop_snapshots(graph))),
    ]
    if not keep_mesh:
        passes.append(("without_mesh", without_mesh))
    if is_exact:
        passes.append(("frame_states", lambda graph: attach_frame_states(graph, polls)))
    passes += [*optimisations(fast_math, for_cpu=is_exact), ("optimized", inline_calls)]
    return run_graph_passes(graph, "capture", passes)


class Specialisation:
    """A function for one signature. Each stage is made when it is first needed."""

    def __init__(self, program: Program, options: Options) -> None:
        self.program = program
        self.options = options
        self._optimised: dict[bool, Graph] = {}
        self.executable: Executable | None = None
        self.hits = 0  # Those that Python has served.
        self.replay: Replay | None = None  # If Python may take over a call that is refused midway.
        self.guard_program: object = None  # See `dispatch.native`.

    @property
    def optimised(self) -> Graph:
        return self.optimised_for(self.options.backend)

    def optimised_for(self, backend: Backend) -> Graph:
        is_exact = isinstance(backend, Unwinding)
        if is_exact not in self._optimised:
            graph = self._logged if self._replays and not is_exact else self.program.graph
            self._optimised[is_exact] = optimised(graph, self.options.fast_math, True, is_exact)
        return self._optimised[is_exact]

    @functools.cached_property
    def _replays(self) -> bool:
        """Whether a call that fails is replayed. On a mesh, only one rank sees the host calls."""
        backend = self.options.backend
        if (mesh := getattr(backend, "mesh", None)) is not None:
            return mesh.comm is None and not any(
                node.calls_host for node in self.program.graph.nodes
            )
        return not isinstance(backend, Unwinding)

    @functools.cached_property
    def _logged(self) -> Graph:
        return logging_host_calls(self.program.graph)

    def _for_replay(self) -> Executable:
        fast_math = self.options.fast_math
        with no_fork(), np.errstate(all="ignore"):
            graph = optimised(self._logged, fast_math, is_exact=True)
            return registry.chosen("cpu", fast_math).compile(graph)

    def compile(self) -> Executable:
        if self.executable is None:
            with no_fork(), collector_paused(), np.errstate(all="ignore"):
                executable = self._compiled()
            if self.options.debug_nans:
                from numfuse.reports.nans import watching_for_nans

                executable = watching_for_nans(executable, self.program)
            if self.program.resident is not None:
                executable = with_transfers(executable, self.program.graph, self.options.backend)
            self.executable = executable
        return self.executable

    def _compiled(self) -> Executable:
        backend = self.options.backend
        if isinstance(backend, Caching) and not dump_directory():  # A hit runs no pass.
            settings = f"fast_math={self.options.fast_math}"
            return backend.compile_captured(self.program.graph, lambda: self.optimised, settings)
        executable = backend.compile(self.optimised)
        if self._replays:
            return with_replay(executable, self.optimised, self._for_replay)
        return executable

    @np.errstate(all="ignore")
    def as_text(self, stage: str) -> str:
        options = self.options
        if stage == "graph":
            return to_text(self.program.graph)
        if stage == "optimized":
            return to_text(self.optimised)
        own = getattr(options.backend, "stages", None)
        if stage in registry.STAGES and stage not in (own or ()):
            other = registry.chosen(registry.STAGES[stage], options.fast_math)
            return other.as_text(self.optimised_for(other), stage)
        if own is not None and stage not in own:
            known = dict.fromkeys(["graph", "optimized", "stablehlo", *registry.STAGES, *own])
            raise ValueError(f"there is no stage {stage!r}: use one of {', '.join(known)}")
        return options.backend.as_text(self.optimised, stage)

    def subject(
        self, items: Sequence[Any] = (), as_text: Callable[[str], str] | None = None
    ) -> Subject:
        """For a report. Without a call's `items`, its numbers and sizes are unknown."""
        settings = self.options.backend, self.options.fast_math
        services = self.compile, as_text or self.as_text
        return Subject(self.program, self.optimised, *settings, items, *services)


class Compiled:
    """What `lowered.compile()` returns. Call it as you would the function."""

    __module__ = "numfuse"

    def __init__(self, run: Callable[..., Any], executable: Executable) -> None:
        self._run, self._executable = run, executable

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._executable, *args, **kwargs)

    def cost_analysis(self) -> dict[str, float]:
        """The back end's own estimates for the code that it made, such as XLA's."""
        own = getattr(inspect.unwrap(self._executable), "cost_analysis", None)
        if own is None:
            raise ValueError("this back end has no analysis: use `lowered.cost_analysis()`")
        return dict(own())


class Lowered:
    """What `fast.lower(...)` returns."""

    __module__ = "numfuse"

    def __init__(
        self,
        stages: Specialisation,
        key: object,
        flatten: Callable[..., tuple[object, FlatInputs]],
        standalone: Callable[..., Standalone],
        call: FlatInputs,
    ) -> None:
        self._stages = stages
        self._key = key
        self._flatten = flatten
        self._call = call
        self._standalone = standalone  # It takes the last arguments of `exporting.standalone`.

    @np.errstate(all="ignore")
    def as_text(self, stage: str = "optimized") -> str:
        """The program at one stage of its compilation, for this back end or another.

        The stages are "graph", "optimized", "loops", "llvm", "asm", "ptx", "stablehlo", "hlo",
        "optimized_hlo" and "linalg", and any that the function's own back end adds.
        """
        if stage == "stablehlo":
            from numfuse.stablehlo.exporting.module import standalone_text

            return standalone_text(self._standalone(True))
        return self._stages.as_text(stage)

    @np.errstate(all="ignore")
    def cost_analysis(self) -> CostAnalysis:
        """Flops, bytes moved, temporary memory and kernels: in total, and for each kernel."""
        from numfuse.reports.costs import cost_analysis

        return cost_analysis(self._subject())

    def _subject(self) -> Subject:
        return self._stages.subject(self._call.items, self.as_text)

    @np.errstate(all="ignore")
    def export_c(
        self,
        directory: str | os.PathLike[str],
        name: str,
        target: str | None = None,
        *,
        cpu: str | None = None,
        threads: int = 1,
        library: Literal["static", "shared"] | None = None,
        embed_weights: bool = True,
    ) -> list[Path]:
        """Write `name.o` and `name.h` for an LLVM triple, by default this machine's.

        `cpu` is "x86-64-v2" (the default), "x86-64-v3", "x86-64-v4", "armv8-a" or "native".
        Returns the files.
        """
        from numfuse.backends.c.export import export_c

        function = self._standalone(embed_weights, is_exact=True)
        return export_c(
            function, directory, name, target, cpu=cpu, threads=threads, library=library
        )

    @np.errstate(all="ignore")
    def export_vmfb(self, path: str | os.PathLike[str]) -> Path:
        """Write an IREE module with the interface of `as_text("stablehlo")`. Returns the file.

        It is for the function's own IREE target, or else this machine's CPU.
        """
        from numfuse.backends.iree.backend import export_vmfb

        return export_vmfb(self._standalone(True), Path(path), self._stages.options.backend)

    @np.errstate(all="ignore")
    def as_low_level_callable(self) -> Any:
        """A `scipy.LowLevelCallable`, which SciPy calls without running Python.

        Lower the function on floats for `quad` and `nquad`, on a float64 vector for
        `generic_filter`, on two for `generic_filter1d`, or on a tuple of ints for
        `geometric_transform`. As in an export, globals are compiled in.
        """
        from numfuse.backends.cpu.low_level import low_level_callable

        function = self._standalone(True)
        with no_fork():
            return low_level_callable(function)

    def compile(self) -> Compiled:
        """A function for exactly these types, which raises TypeError rather than recompile."""
        return Compiled(self._run, self._stages.compile())

    def _run(self, executable: Executable, /, *args: Any, **kwargs: Any) -> Any:
        try:
            key, flat = self._flatten(args, kwargs)
            if key != self._key or not self._stages.program.matches(flat):
                raise TypeError(
                    "this function was compiled for other arguments: their shapes, dtypes, "
                    "layouts, overlaps and static values, and the globals, must be the same"
                )
            if not error_modes.are_quiet():
                return error_modes.run_checked(self._stages.program, executable, flat)
            return self._stages.program.run(executable, flat.items)
        except BaseException as error:
            hide_internals(error)
            raise
