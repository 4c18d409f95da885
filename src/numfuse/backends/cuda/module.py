"""Emits each distinct kernel of a plan once, into one LLVM module, and turns that into PTX.

Every parameter is 64 bits: the addresses of the slots, then the scalars that the host has.
"""

from __future__ import annotations

import logging
from collections.abc import Hashable
from dataclasses import dataclass

from llvmlite import ir

from numfuse.backends.codegen.llvm import engine
from numfuse.backends.codegen.llvm.builder import I64, POINTER, VOID, define
from numfuse.backends.codegen.llvm.evaluator import CodeOptions
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.cuda.planning import HostProgram
from numfuse.backends.cuda.steps import Launch, all_steps
from numfuse.backends.cuda.thread import WIDEST, Row, Thread
from numfuse.errors import Unsupported
from numfuse.ir.dims import Symbol
from numfuse.ir.types import DType
from numfuse.loops.ir.expressions import Slot, dtype_of

_log = logging.getLogger(__name__)
# The driver compiles this for whichever newer GPU it finds.
TARGET = Target("nvptx64-nvidia-cuda", "sm_75", "+ptx70", 0)
WORD = 8
_MOST_PARAMETERS = 4096 // WORD


@dataclass(frozen=True)
class Entry:
    """How to call a launch's kernel."""

    name: str
    slots: tuple[Slot, ...]
    symbols: tuple[Symbol, ...]


def word_count(dtype: DType) -> int:
    return -(-dtype.itemsize // WORD)


class Module:
    def __init__(self, plan: HostProgram, fast_math: bool) -> None:
        self._plan, self._options = plan, CodeOptions(TARGET, fast_math)
        self._module = ir.Module("kernels")
        self._names: dict[Hashable, str] = {}
        launches = (step for step in all_steps(plan.steps) if isinstance(step, Launch))
        self.entries = {launch: self._entry(launch) for launch in launches}
        self.names = list(self._names.values())
        self._optimised = engine.optimise(str(self._module), TARGET)

    def llvm(self) -> str:
        return str(self._optimised)

    def ptx(self) -> str:
        return engine.assembly(self._optimised.clone(), TARGET)

    def _entry(self, launch: Launch) -> Entry:
        cells, checks = self._plan.cells, self._plan.checks
        slots = (*launch.slots, *(cells[at] for at in launch.symbols if at in cells))
        slots += (checks.status,) if checks.steps else ()
        symbols = tuple(symbol for symbol in launch.symbols if symbol not in cells)
        key = (launch.key, tuple((at in cells, at in launch.results) for at in launch.symbols))
        is_new = key not in self._names
        name = self._names.setdefault(key, f"{launch.name}_{len(self._names)}")
        entry = Entry(name, slots, symbols)
        if is_new:
            _log.debug("the kernel %s runs in %s blocks", entry.name, launch.blocks)
            self._define(launch, entry)
        return entry

    def _define(self, launch: Launch, entry: Entry) -> None:
        cells, checks = self._plan.cells, self._plan.checks
        words = sum(word_count(dtype_of(symbol)) for symbol in entry.symbols)
        if len(entry.slots) + words > _MOST_PARAMETERS:
            problem = f"a kernel would take more than {_MOST_PARAMETERS} arrays and numbers"
            raise Unsupported(problem, hint="stack the small arrays that its loop uses")
        parameters = [*[POINTER] * len(entry.slots), *[I64] * words]
        builder = define(self._module, entry.name, VOID, parameters, attributes=["convergent"])
        builder.function.calling_convention = "ptx_kernel"
        thread, arguments = Thread(builder, self._options), iter(builder.arguments)
        for slot in entry.slots:
            pointer = thread.pointers[slot] = next(arguments)
            pointer.attributes.align = WIDEST
            if slot in launch.read_only:  # It may then be read through the cache for constant data.
                pointer.add_attribute("noalias")
        for symbol in entry.symbols:
            dtype = dtype_of(symbol)
            space = builder.stack(I64, word_count(dtype))
            for position in range(word_count(dtype)):
                builder.write(next(arguments), space, position)
            thread.frame.symbols[symbol] = Row(builder, space, dtype)[0]
        for symbol in filter(cells.__contains__, launch.symbols):
            thread.frame.symbols[symbol] = thread.row(cells[symbol])[0]
        if checks.steps:
            # The host has not yet seen the failure, and this kernel may rely on that check.
            with builder.if_then(thread.row(checks.status)[0].differs(0), likely=False):
                builder.ret_void()
        launch.emit(thread)
        for value in launch.results:
            thread.row(cells[value])[0] = thread.frame.symbols[value]
        builder.ret_void()
