"""Emits operations in their simplest form, reusing equal ones that are in scope.

This is value numbering with rewrite rules. Asked for `add(a, b)`, the emitter first looks for an
equal node in the enclosing regions, then tries the rules for `add`, and only then emits a node. It
also knows the conditions in force: inside `if i < n`, asking for `i < n` gives the constant True.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Graph, Node, Primitive, Region, Value, building, current_region, emit
from numfuse.ir.types import BOOL, BOOL_SCALAR, INDEX, INDEX_SCALAR, Array, DType
from numfuse.ops.build import known
from numfuse.ops.elementwise import Elementwise, Select
from numfuse.ops.sources import Constant, DimValue, Undefined
from numfuse.ops.views import Reshape, View, Window
from numfuse.passes.ranges import Ranges
from numfuse.passes.scopes import Scopes

# Given the emitter, an operation and its operands, returns an equal value or None.
Rule: TypeAlias = Callable[..., Value | None]

LARGEST_FOLDED = 1024  # Elements. A chain of folded updates keeps a copy for each.


def uniform(value: Value) -> Array | None:
    """The one element that a scalar constant, or a broadcast of one, holds."""
    array = known(value)
    return None if array is None or array.ndim else array


def opposite(name: str, operands: Sequence[Value]) -> tuple[str, tuple[Value, ...]] | None:
    """The comparison that is true where this one is false. NaN leaves an ordering with none."""
    if name in ("equal", "not_equal"):
        return "equal" if name == "not_equal" else "not_equal", tuple(operands)
    if name in ("less", "less_equal") and operands[0].dtype.kind in "iub":
        return "less" if name == "less_equal" else "less_equal", tuple(reversed(operands))
    return None


class Emitter:
    """Builds one graph. Rules emit through it too, so what they make is simplified in turn."""

    def __init__(
        self, graph: Graph, rules: Callable[[Primitive], Sequence[Rule]], fast_math: bool
    ) -> None:
        self.fast_math = fast_math
        self._graph = graph
        self._rules = rules
        self._scopes = Scopes()
        self.ranges = Ranges(self._scopes)
        self._available: dict[Hashable, Value] = {}
        self._shared: dict[Hashable, Sequence[Value]] = {}
        self._constants: dict[Hashable, Value] = {}
        self.truths: dict[Value, Value] = {}  # Conditions whose outcome is known here.
        self._loop: Region | None = None
        self.depth = 0  # Of the region being built.

    @contextlib.contextmanager
    def region(self, is_loop: bool) -> Iterator[Region]:
        outer, self.depth = self._loop, self.depth + 1
        with self._scopes.nested(), building(Region()) as region:
            self._loop = region if is_loop else outer
            yield region
        self._loop, self.depth = outer, self.depth - 1

    def make(self, op: Primitive, *operands: Value) -> Value:
        """The result of a pure operation."""
        if op.contents is not None:
            return self.constant(op.contents)
        key = self._key(op, operands)
        value = self._available.get(key)
        if value is None:
            value = self._simplified(op, operands)
            self._scopes.put(self._available, key, value)
        return self.truths.get(value, value)

    def make_several(self, op: Primitive, *operands: Value) -> Sequence[Value]:
        """The results of a pure operation that has more than one, and no rules."""
        if (op, operands) not in self._shared:
            self._scopes.put(self._shared, (op, operands), emit(op, operands).results)
        return self._shared[op, operands]

    def existing(self, op: Primitive, *operands: Value) -> Value | None:
        return self._available.get(self._key(op, operands))

    def _key(self, op: Primitive, operands: tuple[Value, ...]) -> Hashable:
        # A fill costs nothing where it is used, but one from outside a loop may be stored, and
        # then copied by each iteration that writes to it.
        return (op, operands, self._loop) if op.is_generated else (op, operands)

    def _simplified(self, op: Primitive, operands: tuple[Value, ...]) -> Value:
        for rule in self._rules(op):
            # An opaque name for a large dimension must stay, or those made from it would grow.
            replacement = rule(self, op, *operands)
            if replacement and not (operands and dims.is_large(replacement.expression or 0)):
                return replacement
        (value,) = emit(op, operands).results
        if 0 in value.shape and not isinstance(op, Undefined):
            current_region().nodes.pop()
            return self.make(Undefined(value.type))
        self.ranges.define(value)
        if value.expression is None or not operands or not self.ranges.is_exact(value):
            return value
        current_region().nodes.pop()
        canonical = self.dim_value(value.dim)
        self.ranges.narrow(canonical, self.ranges.span(value))
        return canonical

    def constant(self, element: Any, dtype: DType | None = None) -> Value:
        """Constants are made once, at the top level, so equal ones are the same value."""
        array = np.asarray(element, dtype, order="C")
        key: Hashable
        if array.size > LARGEST_FOLDED:
            key = Constant(array)
        else:
            bits = array.tobytes()
            if array.ndim and array.size and bits == bits[: array.itemsize] * array.size:
                return self.fill(array.shape, array.flat[0], array.dtype)
            key = array.dtype, array.shape, bits
        if key not in self._constants:
            with building(self._graph):
                self._constants[key] = Constant(array)()
            self.ranges.define(self._constants[key])
        return self._constants[key]

    def fill(self, shape: Shape, element: Any, dtype: DType) -> Value:
        return self.repeat(self.constant(element, dtype), shape)

    def repeat(self, scalar: Value, shape: Shape) -> Value:
        return self.make(View(shape, ()), scalar) if shape else scalar

    def dim_value(self, dim: Dim) -> Value:
        if isinstance(dim, int):
            return self.constant(dims.wrapped(dim), INDEX)
        return self.make(DimValue(dim))

    def apply(self, name: str, *operands: Value) -> Value:
        return self.make(Elementwise(name), *operands)

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        return self.make(Select(), condition, if_true, if_false)

    def view(self, base: Value, window: Window) -> Value:
        return self.make(View(window.shape, window.index), base)

    def reshape(self, operand: Value, shape: Shape) -> Value:
        return self.make(Reshape(shape), operand)

    def assume(self, condition: Value, truth: bool) -> None:
        """Take the outcome of a condition, and what follows from it, as known in this region."""
        pending = [(condition, truth)]
        while pending:
            condition, truth = pending.pop()
            if condition in self.truths or condition.type != BOOL_SCALAR:
                continue
            if known(condition) is not None:
                continue
            self._scopes.put(self.truths, condition, self.constant(truth, BOOL))
            match condition.producer:
                case Node(Elementwise("invert"), [operand]):
                    pending.append((operand, not truth))
                case Node(Elementwise("bitwise_and" | "bitwise_or" as name), operands):
                    if truth == (name == "bitwise_and"):
                        pending += [(operand, truth) for operand in operands]
                case Node(Elementwise(name), [left, _] as operands):
                    if other := opposite(name, operands):
                        key = self._key(Elementwise(other[0]), other[1])
                        self._scopes.put(self._available, key, self.constant(not truth, BOOL))
                    if left.type == INDEX_SCALAR:
                        self.ranges.assume(name, operands, truth)
