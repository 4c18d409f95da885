"""Emits the expressions of a loop program, at one point or along a vector of points."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from numfuse.backends.codegen.llvm import maths, special_functions, types
from numfuse.backends.codegen.llvm.builder import I1, I64, Builder, Value
from numfuse.backends.codegen.llvm.lookups import can_look_up, look_up, table_size
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.llvm.vectors import (
    ONE_LANE,
    Access,
    Lanes,
    element_pointer,
    integers,
    interleaved,
)
from numfuse.ir import dims
from numfuse.ir.dims import Application, Atom, Dim, Symbol
from numfuse.ir.sizes import follow_inputs, guess
from numfuse.ir.types import INDEX, DType
from numfuse.loops.ir import kept
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Indirect,
    Literal,
    Load,
    Place,
    Position,
    Scalar,
    Slot,
    axis_symbol,
    is_stretch,
    ordered,
    stride,
)
from numfuse.loops.ir.program import Store
from numfuse.ops.elementwise import Bitcast, Cast, Elementwise
from numfuse.ops.special import SpecialFunction

_ON_INDEXES = {"floordiv": "floor_divide", "min": "minimum", "max": "maximum"}


@dataclass(frozen=True)
class CodeOptions:
    target: Target
    fast_math: bool


@dataclass(frozen=True)
class Environment:
    """A function that is being emitted, and what the program's names stand for in it."""

    builder: Builder
    options: CodeOptions
    symbols: MutableMapping[Symbol, Value]
    pointer: Callable[[Slot], Value]
    tags: Mapping[Slot, Value]

    def dim(self, dim: Dim) -> Value:
        return self.builder.index(Evaluator(self).dim(dim))

    def size(self, dim: Dim) -> Value | int:
        """As `dim`, but a static size stays a Python int."""
        return dim if isinstance(dim, int) else self.dim(dim)


class Write(NamedTuple):
    place: Place
    value: Value
    masks: Sequence[Value | None] | None = None  # See `Evaluator.masks`.


def is_product(expression: Expression) -> bool:
    """Whether this is a multiplication that a fused multiply-add could take over."""
    is_multiply = isinstance(expression, Apply) and expression.op == Elementwise("multiply")
    return is_multiply and expression.dtype.char in "fd"


def _is_a_race(choice: Apply) -> bool:
    """Whether a choice of integers depends on which of two variables is the less."""
    rivals = choice.operands[0].operands
    is_open = len(rivals) == 2 and not any(isinstance(item, Literal) for item in rivals)
    return is_open and choice.dtype.kind in "iu"


def _is_pitch(step: Dim | None) -> bool:
    """Whether a run-time stride spans rows, so that testing for 1 would only add code."""
    return isinstance(step, dims.Expr) and follow_inputs([step]) and guess(step) > 1


def _has_run_time_pitch(offset: Dim) -> bool:
    return any(len(monomial) > 1 for monomial, _ in dims.terms(offset))


class Evaluator:
    """Emits straight-line code. What does not vary along the vector's axis stays a scalar."""

    def __init__(
        self, frame: Environment, axis: int | None = None, lanes: Lanes = ONE_LANE
    ) -> None:
        self.frame = frame
        self.builder = frame.builder
        self.target = frame.options.target
        self.axis = axis if lanes.width > 1 else None
        self.lanes = lanes
        self._values: dict[Expression, Value] = {}
        self._loads: dict[tuple[Slot, Dim], Value] = {}
        self._atoms: dict[tuple[Atom, bool], Value] = {}

    def value(self, root: Expression) -> Value:
        if root not in self._values:
            for node in ordered([root]):
                if node not in self._values:
                    self._values[node] = self._emit(node)
        return self._values[root]

    def vector(self, root: Expression) -> Value:
        return self._widen(self.value(root), self.lanes.width)

    def _widen(self, value: Value, width: int) -> Value:
        is_wide = types.lane_count(value.type) == width
        return value if is_wide else types.splat(self.builder, value, width)

    def _aligned(self, values: Sequence[Value]) -> list[Value]:
        width = max(types.lane_count(value.type) for value in values)
        return [self._widen(value, width) for value in values]

    def apply(self, name: str, dtype: DType, *operands: Value) -> Value:
        return maths.apply(self.builder, self.target, name, dtype, self._aligned(operands))

    def assume_loaded(self, place: Place, value: Value) -> None:
        self._loads[place.slot, place.offset] = value

    def _emit(self, node: Expression) -> Value:
        match node:
            case Literal():
                return types.constant(node.value, node.dtype, 1)
            case Scalar():
                return self.frame.symbols[node.value]
            case Position():
                return self.dim(node.dim, by_lane=True)
            case Load():
                key = (node.place.slot, node.place.offset)
                if key not in self._loads:
                    self._loads[key] = self._load(node.place)
                return self._loads[key]
        assert isinstance(node, Apply)
        operands = self._aligned([self._values[operand] for operand in node.operands])
        op, source = node.op, node.operands[0].dtype
        if isinstance(op, Cast):
            return maths.cast(self.builder, self.target, operands[0], source, node.dtype)
        if isinstance(op, Bitcast):
            return maths.bitcast(self.builder, operands[0], source, node.dtype)
        if isinstance(op, SpecialFunction):
            return special_functions.call(self.builder, op, operands, self.lanes)
        if not isinstance(op, Elementwise):
            choice = maths.select(self.builder, *operands)
            if types.lane_count(choice.type) == 1 and _is_a_race(node):
                # LLVM would otherwise turn some of these back into branches.
                choice.set_metadata("unpredictable", self.builder.module.add_metadata([]))
            return choice
        result = self.apply(op.name, source, *operands)
        is_contractible = getattr(result, "opname", "") in ("fadd", "fsub", "fmul")
        if self.frame.options.fast_math and is_contractible:
            result.flags.append("contract")
        return result

    def dim(self, dim: Dim, by_lane: bool = False) -> Value:
        """An index at the first lane, or at each lane that it varies along."""
        parts = []
        for monomial, factor in dims.terms(dim):
            factors = [self._atom(atom, by_lane) for atom in monomial]
            if factor != 1 or not factors:
                factors.append(types.constant(factor, INDEX, 1))
            parts.append(functools.reduce(lambda *pair: self._integer("mul", pair), factors))
        return functools.reduce(lambda *pair: self._integer("add", pair), parts or [I64(0)])

    def _integer(self, instruction: str, operands: Sequence[Value]) -> Value:
        return getattr(self.builder, instruction)(*self._aligned(operands))

    def _atom(self, atom: Atom, by_lane: bool) -> Value:
        if (atom, by_lane) in self._atoms:
            return self._atoms[atom, by_lane]
        if isinstance(atom, Application):
            sides = [self.dim(atom.left, by_lane), self.dim(atom.right, by_lane)]
            value = self.apply(_ON_INDEXES[atom.name], INDEX, *sides)
        elif isinstance(atom, Indirect):
            value = self.value(atom.expression)
        else:
            value = self.frame.symbols[atom]
            if by_lane and self.axis is not None and atom is axis_symbol(self.axis):
                value = self._integer("add", [value, integers(range(self.lanes.width))])
        self._atoms[atom, by_lane] = value
        return value

    def _locate(self, place: Place) -> tuple[Value, Value | int | None]:
        """The first lane's address and the stride, or else each lane's address and None."""
        step = 0 if self.axis is None else stride(place.offset, self.axis)
        base, dtype, position = self.frame.pointer(place.slot), place.slot.dtype, place.offset
        if self.axis is not None and step and _has_run_time_pitch(position):
            # With the start of its row apart, an access needs no arithmetic of its own in the loop.
            start = dims.split(position, axis_symbol(self.axis))[1]
            start -= dict(dims.terms(start)).get((), 0)
            base = element_pointer(self.builder, base, self.dim(start), dtype, is_inside=False)
            position -= start
        offset = self.dim(position, by_lane=step is None)
        if step is None:
            offset = self._widen(offset, self.lanes.width)
        pointer = element_pointer(self.builder, base, offset, dtype, position is place.offset)
        return pointer, self.dim(step) if isinstance(step, dims.Expr) else step

    def _access(self, slot: Slot, lanes: Lanes) -> Access:
        return Access(self.builder, slot.dtype, lanes, self.frame.tags.get(slot))

    def _load(self, place: Place) -> Value:
        slot, width = place.slot, self.lanes.width
        is_gather = self.axis is not None and stride(place.offset, self.axis) is None
        if is_gather and can_look_up(self.target, width) and (size := table_size(place)):
            offsets = self._widen(self.dim(place.offset, by_lane=True), width)
            return look_up(self.builder, self.frame.pointer(slot), slot.dtype, size, offsets)
        pointer, step = self._locate(place)
        if step is None:
            return self._access(place.slot, self.lanes).gather(pointer)
        if self.axis is not None and is_stretch(stride(place.offset, self.axis)):
            return self._access(place.slot, self.lanes).load_stretched(pointer, step)
        if self.axis is not None and _is_pitch(stride(place.offset, self.axis)):
            return self._access(place.slot, self.lanes).load_apart(pointer, step)
        is_uniform = isinstance(step, int) and step == 0
        return self._access(place.slot, ONE_LANE if is_uniform else self.lanes).load(pointer, step)

    def load_squares(self, places: Sequence[Place]) -> None:
        """Load those places whose vectors are the columns of a square of memory, by its rows."""
        width = self.lanes.width
        if self.axis is None or not self.lanes.is_full or len(places) < width:
            return
        wanted = {(place.slot, place.offset): place for place in places}
        for (slot, offset), place in wanted.items():
            keys = [(slot, offset + column) for column in range(width)]
            step = stride(offset, self.axis)
            if step is None or step in (0, 1, -1) or slot.dtype.kind == "c":
                continue
            if all(key in wanted and key not in self._loads for key in keys):
                pointer, spacing = self._locate(place)
                columns = self._access(slot, self.lanes).load_square(pointer, spacing)
                self._loads.update(zip(keys, columns, strict=True))

    def prepare(self, place: Place) -> None:
        """Emit the loads that a store's address needs, ahead of any store."""
        for symbol in place.indirections:
            self.value(symbol.expression)

    def raise_alarm(self, flag: Slot, condition: Value) -> None:
        builder, width = self.builder, self.lanes.width
        condition = self._widen(condition, width)
        if not self.lanes.is_full:
            condition = builder.and_(condition, self.lanes.mask(builder))
        bits = builder.bitcast(condition, ir.IntType(width))
        with builder.if_then(builder.icmp_unsigned("!=", bits, bits.type(0)), likely=False):
            self._access(flag, ONE_LANE).store(I1(1), self.frame.pointer(flag), 1)

    def store_unless_zero(self, place: Place, value: Value) -> None:
        """Store all the lanes if any has a bit set, which is cheaper than a masked store."""
        builder, dtype = self.builder, place.slot.dtype
        value, where = self._widen(value, self.lanes.width), self._locate(place)
        parts = (
            [builder.extract_value(value, at) for at in (0, 1)] if dtype.kind == "c" else [value]
        )
        size = 1 if dtype.kind == "b" else 8 * dtype.itemsize // len(parts)
        bits = [builder.bitcast(part, ir.IntType(size * self.lanes.width)) for part in parts]
        union = builder.or_(*bits) if len(bits) > 1 else bits[0]
        with builder.if_then(builder.icmp_unsigned("!=", union, union.type(0))):
            self._store_at(place.slot, *where, value, None)

    def masks(self, store: Store) -> list[Value | None] | None:
        """As `kept.masks`, with None for a part that is never stored."""
        if (found := kept.masks(store)) is None:
            return None
        return [None if mask is kept.NEVER else self.vector(mask) for mask in found]

    def store_all(self, stores: Sequence[Write]) -> None:
        """Store in order. Vectors whose elements alternate in memory go there as one run."""
        builder, width = self.builder, self.lanes.width
        for slot in dict.fromkeys(item.place.slot for item in stores):
            own = [item for item in stores if item.place.slot is slot]
            if not self._alternate([item.place for item in own]):
                for item in own:
                    self.store(*item)
                continue
            run = interleaved(builder, [self._widen(item.value, width) for item in own])
            pointer, _ = self._locate(own[0].place)
            access = self._access(slot, Lanes(width * len(own), width * len(own)))
            if any(item.masks for item in own):
                masks = [item.masks[0] if item.masks else self.vector(kept.ALWAYS) for item in own]
                masks = [self.vector(kept.NEVER) if mask is None else mask for mask in masks]
                access.store_where(run, pointer, 1, [interleaved(builder, masks)])
            else:
                access.store(run, pointer, 1)

    def _alternate(self, places: Sequence[Place]) -> bool:
        first, count = places[0], len(places)
        if self.axis is None or not self.lanes.is_full or first.slot.dtype.kind == "c":
            return False
        are_neighbours = all(place.offset - first.offset == at for at, place in enumerate(places))
        return 1 < count == stride(first.offset, self.axis) and are_neighbours

    def store(
        self, place: Place, value: Value, masks: Sequence[Value | None] | None = None
    ) -> None:
        self._store_at(place.slot, *self._locate(place), value, masks)

    def _store_at(
        self,
        slot: Slot,
        pointer: Value,
        step: Value | int | None,
        value: Value,
        masks: Sequence[Value | None] | None,
    ) -> None:
        access = self._access(slot, self.lanes)
        value = self._widen(value, self.lanes.width)
        if masks:
            access.store_where(value, pointer, step, masks)
        elif step is None:
            access.scatter(value, pointer)
        else:
            access.store(value, pointer, step)
