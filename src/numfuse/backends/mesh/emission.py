"""The CPU back end for one rank, whose code makes its exchanges with no Python in between."""

from __future__ import annotations

from numfuse.backends.codegen.emission import Main
from numfuse.backends.codegen.llvm.builder import POINTER, Value
from numfuse.backends.codegen.storage import FAILED
from numfuse.backends.cpu.backend import CPU
from numfuse.backends.mesh import communicator
from numfuse.backends.mesh.communicator import RankOutcome
from numfuse.ir.graph import Node
from numfuse.loops.ir.expressions import Expression, Slot
from numfuse.loops.ir.program import Callback, Step, Unwind
from numfuse.ops.collectives import Exchange


class _RankMain(Main):
    def _context(self) -> Value:
        return self.builder.read(POINTER, self.storage.home(len(self.source.parameters) - 1))

    def _step(self, step: Step) -> None:
        match step:
            case Callback(
                Node(Exchange()),
                (_, Expression() as number, Slot() as message, Slot() as table),
                (result,),
            ):
                builder, context = self.builder, self._context()
                function = builder.read(POINTER, context, communicator.FUNCTION)
                arguments = *self._values([number]), *map(self.frame.pointer, (message, table))
                received = builder.call_pointer(function, POINTER, context, *arguments, self.host)
                self.storage.fail_unless(builder.is_not_null(received), FAILED)
                self.storage.point(result, received)
            case _:
                super()._step(step)

    def _may_stop(self, exit: Unwind | None) -> None:
        """A long loop also ends when another rank has failed."""
        builder, context = self.builder, self._context()
        stop = builder.read_atomic(builder.read(POINTER, context, communicator.STOP))
        with builder.if_then(stop.differs(0), likely=False):
            builder.write(int(RankOutcome.STOPPED), context, communicator.ENDING)
            self.storage.fail(FAILED)
        super()._may_stop(exit)


class RankCPU(CPU):
    emitter = _RankMain
    shares_loops = False  # In an endless one, the pool's tasks would miss another rank's failure.
