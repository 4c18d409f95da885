"""The CPU back end: from an optimised graph to machine code."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable

from numfuse.backends import disk
from numfuse.backends.codegen import matmul
from numfuse.backends.codegen.emission import Main, lower_for
from numfuse.backends.codegen.flow import step_work
from numfuse.backends.codegen.llvm import engine
from numfuse.backends.codegen.llvm.evaluator import CodeOptions
from numfuse.backends.codegen.llvm.target import Target, host
from numfuse.backends.codegen.routines.addresses import scipy_build
from numfuse.backends.codegen.runtime import pool
from numfuse.backends.codegen.runtime.parallel_jobs import alongside, linkable_code
from numfuse.backends.cpu import shim
from numfuse.backends.cpu.executable import NativeExecutable
from numfuse.backends.cpu.image import Image, SiteRecord, from_bytes, to_bytes
from numfuse.backends.cpu.results import memory_handler
from numfuse.backends.fingerprint import Fingerprint, Indescribable
from numfuse.ir.graph import Graph
from numfuse.ir.shapes import static_size
from numfuse.loops.ir.printer import to_text
from numfuse.loops.ir.program import Program, Repeat, kernel_count, walk
from numfuse.ops.effects.draws import Draw

_MOST_BRIEF_WORK = 20_000  # Some microseconds.


class CPU:
    """Compiles for this processor, or for a `target` that it can run. Text works for any target."""

    stages = ("loops", "llvm", "asm")
    unwinds = True
    follows_strides = True
    emitter: type[Main] = Main
    shares_loops = True

    def __init__(self, target: Target | None = None, fast_math: bool = False) -> None:
        self.target = target or host()
        self.fast_math = fast_math

    def __reduce__(self) -> tuple[object, ...]:
        # It may be unpickled on another processor.
        return type(self), (None if self.target is host() else self.target, self.fast_math)

    def _lower(self, graph: Graph) -> Program:
        return lower_for(graph, self.target, pool.thread_count(), self.fast_math, self.shares_loops)

    def compile(self, graph: Graph) -> NativeExecutable:
        return NativeExecutable(graph, self._image(graph))

    def compile_captured(
        self, captured: Graph, optimise: Callable[[], Graph], settings: str
    ) -> NativeExecutable:
        # No key describes what a subclass does.
        if type(self) is not CPU or disk.directory() is None:
            return self.compile(optimise())
        try:
            source = Fingerprint(captured)
        except Indescribable:
            return self.compile(optimise())
        machine = (engine.VERSION, self.target, pool.thread_count(), scipy_build())
        key = repr((source.digest, settings, self.fast_math, machine))
        if stored := disk.load(key):
            return NativeExecutable(captured, from_bytes(stored, source))
        image = self._image(optimise())
        with contextlib.suppress(Indescribable):
            disk.store(key, to_bytes(image, source))
        return NativeExecutable(captured, image)

    def _image(self, graph: Graph) -> Image:
        program = self._lower(graph)
        emitted = self.emitter(graph, program, CodeOptions(self.target, self.fast_math)).emit()
        compile_text = functools.partial(linkable_code, emitted.text, self.target)
        results = (None if static_size(at.shape) is None else at.type for at in graph.results)
        return Image(
            code=alongside(compile_text, _routines(emitted.imports.values())),
            imports=emitted.imports,
            constants=emitted.constants,
            sites=tuple(map(SiteRecord.of, emitted.sites)),
            objects=tuple(program.objects),
            results=tuple(results),
            workspace_bytes=emitted.workspace_bytes,
            temp_bytes=program.memory.arena_bytes,
            kernels=kernel_count(program),
            is_brief=_is_brief(program),
            needs_gil=_needs_gil(graph),
        )

    def as_text(self, graph: Graph, stage: str) -> str:
        if stage not in self.stages:
            known = ", ".join(("graph", "optimized", *self.stages))
            raise ValueError(f"the CPU back end has no stage {stage!r}: use one of {known}")
        program = self._lower(graph)
        if stage == "loops":
            return to_text(program)
        emitted = self.emitter(graph, program, CodeOptions(self.target, self.fast_math)).emit()
        module = engine.optimise(emitted.text, self.target)
        return str(module) if stage == "llvm" else engine.assembly(module, self.target)


def _routines(imports: Iterable[Callable[[], int]]) -> list[Callable[[], object]]:
    """What loads the routines that a program needs, slowest first. Other imports can wait."""
    finders = list(imports)
    products = [find for find in finders if getattr(find, "func", None) is matmul.address]
    threads = [pool.address] if pool.address in finders and not products else []
    return [*products, *threads, shim.entry, memory_handler]


def _needs_gil(graph: Graph) -> bool:
    """Never where another thread of the run might wait for it: a rank's, or one in a library."""
    ops = [node.op for node in graph.walk()]
    draws = any(isinstance(op, Draw) and op.stream == "Random" for op in ops)
    return draws and not any(op.mesh or op.is_collective or op.calls_library for op in ops)


def _is_brief(program: Program) -> bool:
    steps = list(walk(program.body))
    if any(isinstance(step, Repeat) for step in steps):
        return False
    work = sum(map(step_work, steps))
    return isinstance(work, int) and work <= _MOST_BRIEF_WORK
