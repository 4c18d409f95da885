"""A convenience layer over `llvmlite.ir`: functions, loops, variables and index arithmetic.

    builder = define(module, "total", F64, [POINTER, I64])
    data, count = builder.arguments
    with builder.loop(0, count, carried=[F64(0)]) as loop:
        element = builder.read(F64, data, loop.index)
        loop.carry(builder.fadd(loop.values[0], element))
    builder.ret(loop.values[0])

Wherever these helpers take an index, a Python int stands for an i64 constant. Loop indexes and
i64 arguments are `Index` objects: ordinary IR values that also have arithmetic operators.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

from numfuse.backends.codegen.llvm.lines import LineBuilder

Value: TypeAlias = Any  # An IR value; llvmlite has no annotations.
Type: TypeAlias = Any

VOID = ir.VoidType()
I1 = ir.IntType(1)
I8 = ir.IntType(8)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
F64 = ir.DoubleType()
POINTER = ir.PointerType()
NULL = POINTER(None)
_word = functools.lru_cache(maxsize=1024, typed=True)(I64)


def declare(module: ir.Module, name: str, result: Type, parameters: Iterable[Type]) -> Value:
    """The module's function of this name, which is declared if it is not there yet."""
    if name in module.globals:
        return module.globals[name]
    return ir.Function(module, ir.FunctionType(result, list(parameters)), name)


def define(
    module: ir.Module,
    name: str,
    result: Type,
    parameters: Iterable[Type],
    *,
    internal: bool = False,
    attributes: Iterable[str] = (),
) -> Builder:
    """Start a function's body. The caller ends it with `ret`, `ret_void` or `finish`."""
    function = declare(module, name, result, parameters)
    if internal:
        function.linkage = "internal"
    for attribute in ("nounwind", *attributes):
        function.attributes.add(attribute)
    return Builder(function)


def constant(value: Value | int, like: Type = I64) -> Value:
    """Turn a Python int into a constant, and leave an IR value alone."""
    if not isinstance(value, int):
        return value
    return _word(value) if like is I64 else like(value)


def _arithmetic(instruction: str, *, reflected: bool = False) -> Callable[[Index, Any], Index]:
    def method(self: Index, other: Value | int) -> Index:
        operands = [self.value, constant(other)]
        if reflected:
            operands.reverse()
        return Index(self.builder, getattr(self.builder, instruction)(*operands))

    return method


def _comparison(operator: str) -> Callable[[Index, Any], Value]:
    def method(self: Index, other: Value | int) -> Value:
        return self.builder.icmp_signed(operator, self.value, constant(other))

    return method


class Index(ir.Value):  # type: ignore[misc]
    """A signed i64 whose operators emit instructions. `//` and `%` take non-negative operands."""

    type = I64

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder = builder
        self.value: Value = value.value if isinstance(value, Index) else value

    def get_reference(self) -> str:
        return str(self.value.get_reference())

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__ = _arithmetic("sub")
    __rsub__ = _arithmetic("sub", reflected=True)
    __floordiv__ = _arithmetic("udiv")
    __rfloordiv__ = _arithmetic("udiv", reflected=True)
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("ashr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    differs = _comparison("!=")


class LoopBuilder:
    """A loop being emitted. After it, `values` holds the final carried values."""

    index: Index  # Only a counted loop has one.

    def __init__(self, builder: Builder, values: Sequence[Value], after: ir.Block) -> None:
        self._builder = builder
        self._after = after
        self.values = [builder.wrap(value) for value in values]
        self.following = list(self.values)

    def carry(self, *values: Value | int) -> None:
        """Give the carried values of the next iteration."""
        self.following = [constant(value) for value in values]

    def require(self, condition: Value) -> None:
        """Leave the loop here unless the condition holds, keeping this iteration's `values`."""
        body = self._builder.append_basic_block("body")
        self._builder.cbranch(condition, body, self._after)
        self._builder.position_at_end(body)


class Variable:
    """A mutable local, which LLVM turns into registers."""

    def __init__(self, builder: Builder, type: Type) -> None:
        self._builder = builder
        self._type = type
        self.address = builder.stack(type)
        self.mirrors: list[Value] = []  # Addresses that get each new value too.

    def get(self) -> Value:
        return self._builder.wrap(self._builder.load(self.address, typ=self._type))

    def set(self, value: Value | int) -> None:
        for address in (self.address, *self.mirrors):
            self._builder.store(constant(value, self._type), address)


class Builder(LineBuilder):
    """An `IRBuilder` positioned in a new function's body."""

    def __init__(self, function: ir.Function) -> None:
        # A block of its own keeps every alloca at the entry, where LLVM can promote it.
        self._entry = ir.IRBuilder(function.append_basic_block("entry"))
        super().__init__(function.append_basic_block("start"))
        self._entry.position_before(self._entry.branch(self.block))
        self.arguments: list[Value] = [self.wrap(argument) for argument in function.args]
        self.open_loops = 0

    def index(self, value: Value | int) -> Index:
        return Index(self, constant(value))

    def wrap(self, value: Value) -> Value:
        """Give an i64 its operators, and leave any other value alone."""
        return Index(self, value) if value.type == I64 else value

    def stack(self, type: Type, count: int = 1, align: int | None = None) -> Value:
        """A pointer to uninitialised stack space that lasts until the function returns."""
        slot = self._entry.alloca(type if count == 1 else ir.ArrayType(type, count))
        slot.align = align
        slot.type = POINTER
        return slot

    def variable(self, initial: Value | int) -> Variable:
        variable = Variable(self, constant(initial).type)
        variable.set(initial)
        return variable

    def offset(self, pointer: Value, count: Value | int, element: Type = I8) -> Value:
        """The pointer moved by `count` elements, which are bytes by default."""
        if isinstance(count, int) and count == 0 and pointer.type.is_opaque:
            return pointer
        return self.gep(pointer, [constant(count)], source_etype=element)

    def read(
        self, type: Type, pointer: Value, index: Value | int = 0, align: int | None = None
    ) -> Value:
        """Load `pointer[index]`."""
        return self.wrap(self.load(self.offset(pointer, index, type), typ=type, align=align))

    def read_atomic(self, pointer: Value, index: Value | int = 0) -> Index:
        """Load a word that other threads write."""
        return self.index(self.load_atomic(self.offset(pointer, index, I64), "seq_cst", 8, typ=I64))

    def write(
        self, value: Value | int, pointer: Value, index: Value | int = 0, align: int | None = None
    ) -> None:
        """Store to `pointer[index]`."""
        value = constant(value)
        self.store(value, self.offset(pointer, index, value.type), align=align)

    def try_exchange(self, pointer: Value, old: Value, new: Value) -> Value:
        """Atomically replace a word if it still holds `old`, and say whether it did."""
        return self.extract_value(self.cmpxchg(pointer, old, new, "seq_cst"), 1)

    def words(self, values: Sequence[Value | int]) -> Value:
        """A new array on the stack, of these 64-bit values."""
        array = self.stack(I64, len(values))
        for position, value in enumerate(values):
            self.write(value, array, position)
        return array

    def finish(self) -> Value:
        """End a function that returns nothing, and give that function."""
        self.ret_void()
        return self.function

    def call_named(self, name: str, result: Type, *arguments: Value | int) -> Value:
        """Call a function or intrinsic by name, declaring it from the arguments' types."""
        values = [constant(argument) for argument in arguments]
        function = declare(self.module, name, result, [value.type for value in values])
        if function.ftype.args != tuple(value.type for value in values):
            return self.wrap(self.call(function, values))  # It knows the rarer cases.
        return self.wrap(self.call_function(function, function.ftype.return_type, values))

    def call_pointer(self, pointer: Value, result: Type, *arguments: Value | int) -> Value:
        """Call through a function pointer."""
        return self.wrap(self.call_function(pointer, result, map(constant, arguments)))

    def is_null(self, pointer: Value) -> Value:
        return self.icmp_unsigned("==", pointer, NULL)

    def is_not_null(self, pointer: Value) -> Value:
        return self.icmp_unsigned("!=", pointer, NULL)

    def choose(self, condition: Value, if_true: Value | int, if_false: Value | int) -> Value:
        return self.wrap(self.select(condition, constant(if_true), constant(if_false)))

    def minimum(self, left: Value | int, right: Value | int) -> Index:
        return self.index(self.choose(self.index(left) < right, left, right))

    def maximum(self, left: Value | int, right: Value | int) -> Index:
        return self.index(self.choose(self.index(left) > right, left, right))

    def ceil_divide(self, count: Value | int, divisor: Value | int) -> Index:
        return (self.index(count) + divisor - 1) // divisor

    def round_up(self, count: Value | int, multiple: Value | int) -> Index:
        return self.ceil_divide(count, multiple) * multiple

    @contextmanager
    def while_loop(self, carried: Iterable[Value | int] = ()) -> Iterator[LoopBuilder]:
        """Repeat the body until a condition given to `Loop.require` fails."""
        before = self.block
        head = self.append_basic_block("loop")
        after = self.append_basic_block("after")
        self.branch(head)
        self.position_at_end(head)
        phis = []
        for initial in map(constant, carried):
            phis.append(self.phi(POINTER if initial.type == POINTER else initial.type))
            phis[-1].add_incoming(initial, before)
        loop = LoopBuilder(self, phis, after)
        self.open_loops += 1
        yield loop
        self.open_loops -= 1
        for phi, following in zip(phis, loop.following, strict=True):
            phi.add_incoming(following, self.block)
        self.branch(head)
        self.position_at_end(after)

    @contextmanager
    def loop(
        self,
        start: Value | int,
        stop: Value | int,
        step: Value | int = 1,
        carried: Iterable[Value | int] = (),
    ) -> Iterator[LoopBuilder]:
        """Repeat the body for each index in `range(start, stop, step)`, with a positive step."""
        with self.while_loop([start, *carried]) as loop:
            loop.index = loop.values.pop(0)
            loop.carry(*loop.values)
            loop.require(loop.index < stop)
            yield loop
            loop.following.insert(0, self.add(loop.index, constant(step), flags=["nsw"]))
