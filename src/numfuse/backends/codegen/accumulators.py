"""Running reductions in vector registers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.llvm import maths, types
from numfuse.backends.codegen.llvm.builder import Builder, Value
from numfuse.backends.codegen.llvm.evaluator import Environment, Evaluator, is_product
from numfuse.backends.codegen.llvm.vectors import shuffle
from numfuse.ir.types import BOOL, INDEX, DType
from numfuse.loops.ir.program import Store
from numfuse.ops.reductions import identity


class Accumulator:
    """A running reduction in vector lanes: the values, and the labels if the store has any."""

    def __init__(self, frame: Environment, store: Store, width: int, dtype: DType) -> None:
        assert store.combine
        self.frame = frame
        self.builder = frame.builder
        self.store = store
        self.combine = store.combine
        self.width = width
        self.dtype = dtype
        initial = [types.constant(identity(store.combine, dtype)[()], dtype, width)]
        initial += [types.constant(0, store.label.dtype, width)] if store.label else []
        self.variables = [self.builder.variable(value) for value in initial]

    def get(self) -> list[Value]:
        return [variable.get() for variable in self.variables]

    def _set(self, state: Sequence[Value]) -> None:
        for variable, value in zip(self.variables, state, strict=True):
            variable.set(value)

    def _apply(self, name: str, dtype: DType, *operands: Value) -> Value:
        return maths.apply(self.builder, self.frame.options.target, name, dtype, operands)

    def _select(self, condition: Value, a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        return [maths.select(self.builder, condition, *pair) for pair in zip(a, b, strict=True)]

    def _beats(self, new: Value, old: Value, dtype: DType) -> Value:
        if dtype.kind not in "fc":
            return self._apply("greater" if self.combine == "maximum" else "less", dtype, new, old)
        stays = self._apply(
            "less_equal" if self.combine == "maximum" else "greater_equal", dtype, new, old
        )
        return self._apply(
            "invert", BOOL, self.builder.or_(stays, self._apply("isnan", dtype, old))
        )

    def _combined(self, old: Value, new: Value) -> Value:
        is_extreme = self.combine in ("maximum", "minimum") and self.dtype.char in "fd"
        if not is_extreme or self.frame.options.target.is_arm:
            return self._apply(self.combine, self.dtype, old, new)
        # One instruction, which keeps an old NaN, and a test for a new one that waits on nothing.
        operator = ">" if self.combine == "maximum" else "<"
        extreme = self.builder.select(self.builder.fcmp_ordered(operator, new, old), new, old)
        nan = types.constant(np.nan, self.dtype, types.lane_count(new.type))
        return self.builder.select(self._apply("isnan", self.dtype, new), nan, extreme)

    def take(self, point: Evaluator) -> None:
        """Add the point's value."""
        store, old = self.store, self.get()
        if store.label:
            found = [point.vector(store.value), point.vector(store.label)]
            new = self._select(self._beats(found[0], old[0], self.dtype), found, old)
        elif self.combine == "add" and is_product(store.value) and point.target.has_fma:
            factors = map(point.vector, store.value.operands)
            new = [self._apply("multiply_add", self.dtype, *factors, old[0])]
        else:
            new = [self._combined(old[0], point.vector(store.value))]
        if not point.lanes.is_full:
            new = self._select(point.lanes.mask(self.builder), new, old)
        self._set(new)

    def is_undecided(self) -> Value:
        """For bools: whether every lane still holds the identity."""
        bits = ir.IntType(self.width)
        neutral = bits(-int(identity(self.combine, BOOL)))
        return self.builder.icmp_unsigned("==", self.builder.bitcast(self.get()[0], bits), neutral)

    def _joined(self, a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        if not self.store.label:
            return [self._combined(a[0], b[0])]
        is_earlier = self.builder.icmp_signed("<", b[1], a[1])
        ties = self.builder.and_(is_earlier, self.builder.not_(self._beats(a[0], b[0], self.dtype)))
        return self._select(self.builder.or_(self._beats(b[0], a[0], self.dtype), ties), b, a)

    def folded(self, width: int, dtype: DType) -> list[Value]:
        """The state, with its lanes combined until `width` are left."""
        state, current = self.get(), self.width
        if self.store.label and width == 1 < current and self.dtype.kind != "c":
            return self._winner(*state)
        if width == 1 < current and self.combine == "add" and self.dtype.kind in "iu":
            # If LLVM only finds out late that halves added together count a mask, it aborts.
            total = types.intrinsic(self.builder, "vector.reduce.add", state[0].type.element, state)
            state, current = [total], 1
        while current > width:
            current //= 2
            low, high = (
                [shuffle(self.builder, value, range(start, start + current)) for value in state]
                for start in (0, current)
            )
            state = self._joined(low, high)
        if dtype != self.dtype:
            state = [
                maths.cast(self.builder, self.frame.options.target, state[0], self.dtype, dtype)
            ]
        return state

    def _winner(self, values: Value, labels: Value) -> list[Value]:
        """The extreme lane. Finding its value and then its label is quicker than moving both."""
        assert self.store.label
        builder, kind = self.builder, self.store.label.dtype
        best = _fold(builder, values, self._combined)
        matches = self._apply("equal", self.dtype, values, types.splat(builder, best, self.width))
        if self.dtype.kind == "f":
            matches = builder.or_(matches, self._apply("isnan", self.dtype, values))
        labels = builder.select(
            matches, labels, types.constant(np.iinfo(kind).max, kind, self.width)
        )
        return [best, _fold(builder, labels, functools.partial(self._apply, "minimum", kind))]

    def result(self, state: Sequence[Value]) -> Value:
        """What is stored for a final state: its label, if it has one."""
        label, target = self.store.label, self.frame.options.target
        return maths.cast(self.builder, target, state[1], label.dtype, INDEX) if label else state[0]

    def absorb(self, part: Accumulator, is_first: bool) -> None:
        state = part.folded(self.width, self.dtype)
        self._set(state if is_first else self._joined(self.get(), state))


def _fold(builder: Builder, vector: Value, join: Callable[[Value, Value], Value]) -> Value:
    while (half := types.lane_count(vector.type) // 2) > 0:
        vector = join(*(shuffle(builder, vector, range(at, at + half)) for at in (0, half)))
    return vector
