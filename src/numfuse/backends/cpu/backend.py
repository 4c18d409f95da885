"""The CPU back end: from an optimised graph to machine code."""

from __future__ import annotations

from numfuse.backends.cpu.emission import emit_program
from numfuse.backends.cpu.executable import NativeExecutable
from numfuse.backends.cpu.repacking import repack
from numfuse.backends.llvm import engine
from numfuse.backends.llvm.evaluator import Options
from numfuse.backends.llvm.target import Target, host
from numfuse.ir.graph import Graph
from numfuse.loops.lowering import lower
from numfuse.loops.memory import plan_memory
from numfuse.loops.printer import to_text
from numfuse.loops.program import Program, kernel_count

_STAGES = ("loops", "llvm", "asm")


class CPU:
    """Compiles for this processor, or for a `target` that it can run. Text works for any target."""

    def __init__(self, target: Target | None = None, fast_math: bool = False) -> None:
        self.target = target or host()
        self.fast_math = fast_math

    def _lower(self, graph: Graph) -> Program:
        program = lower(graph)
        repack(program.body, self.target)
        return program

    def compile(self, graph: Graph) -> NativeExecutable:
        program = self._lower(graph)
        memory = plan_memory(program)
        emitted = emit_program(graph, program, memory, Options(self.target, self.fast_math))
        code = engine.object_code(engine.optimise(emitted.text, self.target), self.target)
        kernels = kernel_count(program)
        return NativeExecutable(graph, emitted, code, program.objects, kernels, memory.arena_bytes)

    def as_text(self, graph: Graph, stage: str) -> str:
        if stage not in _STAGES:
            known = ", ".join(("graph", "optimized", *_STAGES))
            raise ValueError(f"the CPU back end has no stage {stage!r}: use one of {known}")
        program = self._lower(graph)
        if stage == "loops":
            return to_text(program)
        options = Options(self.target, self.fast_math)
        emitted = emit_program(graph, program, plan_memory(program), options)
        module = engine.optimise(emitted.text, self.target)
        return str(module) if stage == "llvm" else engine.assembly(module, self.target)
