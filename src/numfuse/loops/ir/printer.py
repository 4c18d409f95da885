"""Prints a program. Names follow the order of appearance, so equal kernels print alike."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Placeholder, Symbol
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Indirect,
    Kept,
    Literal,
    Load,
    Place,
    Position,
    Scalar,
    Slot,
    ordered,
)
from numfuse.loops.ir.lanes import SideBySide
from numfuse.loops.ir.program import (
    Allocate,
    Assign,
    Block,
    Branch,
    Callback,
    Kernel,
    Nest,
    Product,
    Program,
    Repeat,
    Reserve,
    RoutineCall,
    Step,
    Swap,
    Tiles,
    Unwind,
)
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.special import SpecialFunction


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


class Printer:
    def __init__(self) -> None:
        self.slots: dict[Slot, str] = {}
        self.symbols: dict[Symbol, str] = {}
        self._terms: dict[Expression, str] = {}

    def slot(self, slot: Slot) -> str:
        return self.slots.setdefault(slot, f"m{len(self.slots)}")

    def symbol(self, symbol: Symbol) -> str:
        if isinstance(symbol, Placeholder):
            return repr(symbol)
        if isinstance(symbol, Indirect):
            return self._terms[symbol.expression]
        return self.symbols.setdefault(symbol, f"s{len(self.symbols)}")

    def names(self, symbols: Iterable[Symbol]) -> str:
        return ", ".join(map(self.symbol, symbols))

    def dim(self, dim: Dim) -> str:
        return dims.render(dim, self.symbol)

    def shape(self, shape: Iterable[Dim]) -> str:
        return f"[{', '.join(map(self.dim, shape))}]"

    def place(self, place: Place) -> str:
        return f"{self.slot(place.slot)}[{self.dim(place.offset)}]"

    def _term(self, node: Expression) -> str:
        match node:
            case Literal():
                number = np.array(node.value).astype(node.dtype)
                bits = f":{number.tobytes().hex()}" if number != number else ""
                return f"{node.dtype}({number}{bits})"
            case Scalar():
                return self.symbol(node.value)
            case Position():
                return self.dim(node.dim)
            case Kept():
                return f"kept({self.place(node.place)})"
            case Load():
                return self.place(node.place)
        assert isinstance(node, Apply)
        op = node.op
        name = op.name if isinstance(op, Elementwise) else type(op).__name__.lower()
        if isinstance(op, SpecialFunction):  # Kernels with one text share their code.
            name = f"{op.title}<{op.loop}, {op.output}>"
        return f"{name}({', '.join(self._terms[operand] for operand in node.operands)})"

    def expression(self, root: Expression) -> str:
        for node in ordered([root]):
            self._terms[node] = self._term(node)
        return self._terms[root]

    def expressions(self, roots: Iterable[Expression]) -> str:
        return ", ".join(map(self.expression, roots))

    def nest(self, nest: Nest) -> list[str]:
        lines: list[str] = []
        for node in nest.expressions:
            term = self._terms[node] = self._term(node)
            if isinstance(node, Apply) or (isinstance(node, Load) and node.operands):
                self._terms[node] = f"t{len(lines)}"
                lines.append(f"t{len(lines)}: {node.dtype} = {term}")
        for store in nest.stores:
            value = self._terms[store.value]
            if store.label:
                value = f"where_{store.combine}({value}, {self._terms[store.label]})"
            elif store.combine:
                value = f"reduce_{store.combine}({value})"
            elif store.skips_zeros:
                value += " unless zero"
            lines.append(f"{self.place(store.place)} {'|=' if store.is_alarm else '='} {value}")
        axes = []
        for axis, size in enumerate(nest.sizes):
            kind = "reduced " if axis in nest.reduced else "serial " if axis in nest.serial else ""
            axes.append(f"{kind}i{axis} < {self.dim(size)}")
        return [f"for {', '.join(axes)}:", *_indented(lines)] if axes else lines

    def step(self, step: Step) -> list[str]:
        match step:
            case Kernel(nests, depth, scratch):
                lines = [line for nest in nests for line in self.nest(nest)]
                if not nests[0].sizes:
                    return lines
                head = f" by rows of {self.shape(nests[0].sizes[:depth])}" if depth else ""
                head += f" with scratch {', '.join(map(self.slot, scratch))}" if scratch else ""
                return [f"kernel{head}:", *_indented(lines)]
            case Assign(value, expression):
                return [f"{self.symbol(value)} = {self.expression(expression)}"]
            case Product(shape, depth, left, right, result, epilogue, layout):
                operands = f"{self.place(left)}, {self.place(right)}, depth {self.dim(depth)}"
                operands += ", lower triangle" if step.is_triangle else ""
                target = self.slot(result) if layout is None else self.place(step.output)
                head = f"{target} = matmul{self.shape(shape)}({operands})"
                return [f"{head} then:", *_indented(self.nest(epilogue))] if epilogue else [head]
            case RoutineCall(op, count, slots, shapes):
                names = list(map(self.slot, slots))
                for at, offset in enumerate(step.offsets):
                    names[at] = f"({names[at]} + {self.dim(offset)})" if offset != 0 else names[at]
                arrays = zip(names, map(self.shape, shapes), strict=True)
                items = "interleaved items" if step.is_interleaved else "items"
                listed = ", ".join(map("".join, arrays))
                return [f"{type(op).__name__.lower()} for {self.dim(count)} {items}: {listed}"]
            case Reserve(slot, shape, kept):
                keeping = f" keeping {self.dim(kept)}" if kept != 0 else ""
                return [f"reserve {self.slot(slot)}{self.shape(shape)}{keeping}"]
            case Allocate(slot, shape, result):
                return [f"allocate {self.slot(slot)}{self.shape(shape)} as result {result}"]
            case Swap(first, second):
                return [f"swap {self.slot(first)}, {self.slot(second)}"]
            case Callback(unless=Expression() as holds, fallback=Block() as fallback):
                return [f"unless {self.expression(holds)}, fall back on:", *self.block(fallback)]
            case Callback():
                return [self._callback(step), *self._unwind(step.exit)]
            case Branch(condition, (if_true, if_false), results):
                head = f"{self.names(results)} = " if results else ""
                head += f"if {self.expression(condition)}:"
                return [head, *self.block(if_true), "else:", *self.block(if_false)]
            case Tiles():
                body = Block(step.body.steps)
                return [self._tiles(step), *self._unwind(step.exit), *self.block(body)]
        assert isinstance(step, Repeat)
        head = f"{self.names(step.results)} = " if step.results else ""
        head += f"repeat {self.symbol(step.index)} < {self.dim(step.count)}"
        if isinstance(step, SideBySide):
            head += f" side by side in {step.width} lanes:"
            return [head, *self._unwind(step.exit), *self.block(Block(step.body.steps))]
        state = ", ".join(["proceed", *map(self.symbol, step.carried)])
        head += f" with {state} = {self.expressions(step.initial)}:"
        return [head, *self._unwind(step.exit), *self.block(step.body)]

    def _tiles(self, step: Tiles) -> str:
        parts = [f"tiles {self.symbol(step.index)} < {self.dim(step.count)}"]
        parts += [f"private {' '.join(map(self.slot, step.private))}"] if step.private else []
        for slot, shape, combine in step.reductions:
            parts.append(f"reducing {self.slot(slot)}{self.shape(shape)} by {combine}")
        return f"{', '.join(parts)}:"

    def _unwind(self, exit: Unwind | None) -> list[str]:
        if not exit:
            return []
        first = self.block(exit.block)
        operands = (
            self.slot(item) + self.shape(value.shape)
            if isinstance(item, Slot)
            else self.expression(item)
            for item, value in zip(exit.operands, exit.node.saved, strict=True)
        )
        return [
            f"  on exit: save {', '.join(operands)}{' after:' if first else ''}",
            *_indented(first),
        ]

    def _callback(self, step: Callback) -> str:
        operands = ", ".join(
            self.slot(item) if isinstance(item, Slot) else self.expression(item)
            for item in step.operands
        )
        attributes = step.node.op.attributes()
        if step.unless:
            error = attributes["kind"].__name__
            return f"unless {self.expression(step.unless)}: raise {error}({operands})"
        results = f"{', '.join(map(self.slot, step.results))} = " if step.results else ""
        return f"{results}call {attributes['name']}({operands})"

    def block(self, block: Block) -> list[str]:
        lines = [line for step in block.steps for line in self.step(step)]
        lines += [f"yield {self.expressions(block.scalars)}"] if block.scalars else []
        return list(_indented(lines))


def to_text(program: Program, printer: Printer | None = None) -> str:
    printer = printer or Printer()
    body = printer.block(program.body)
    for delivery in program.deliveries:
        if delivery.slot.home != delivery.home:
            body.append(f"  deliver {printer.slot(delivery.slot)} to array {delivery.home}")
    lines = []
    for slot, name in printer.slots.items():
        note = "" if slot.home is None else f" at array {slot.home}"
        note += "" if slot.writable else ", read only"
        lines.append(f"{name}: {slot.dtype}[{'?' if slot.size is None else slot.size}]{note}")
    return "\n".join([*lines, "program:", *body]) + "\n"


def with_memory_plan(program: Program) -> str:
    """The program's text, and then where its slots lie in the arena, once that is planned."""
    text, offsets = to_text(program, printer := Printer()), program.memory.offsets
    return text + "".join(f"{printer.slot(at)} at byte {offsets[at]}\n" for at in offsets)
