"""Tensors, and the block of text that operations on them are appended to.

A tensor's sizes are ints, or polynomials in the function's dynamic axes, which print as `?`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Application, Dim, Expr, Shape, Symbol
from numfuse.ir.location import Location
from numfuse.ir.types import BOOL, INDEX, ArrayType, DType, kind_of
from numfuse.stablehlo.exporting import syntax

Operand: TypeAlias = "Tensor | Expr | complex"
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    return lambda a, b: apply(name, b, a) if reflected else apply(name, a, b)


def _comparison(direction: str) -> Callable[[Tensor, Operand], Tensor]:
    return lambda a, b: compare(direction, a, b)


@dataclass(frozen=True)
class Tensor:
    """An SSA value. Its operators are StableHLO's, so `/` and `%` truncate for integers."""

    name: str
    type: ArrayType

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __and__, __xor__ = _operator("and"), _operator("xor")
    __mod__, __lshift__ = _operator("remainder"), _operator("shift_left")
    __rshift__ = _operator("shift_right_logical")
    __lt__, __le__, __gt__, __ge__ = (_comparison(name) for name in ("LT", "LE", "GT", "GE"))
    equals, differs = _comparison("EQ"), _comparison("NE")

    def __or__(self, other: Operand) -> Tensor:
        return apply("or", self, other)

    def __neg__(self) -> Tensor:
        return apply("negate", self)

    def __invert__(self) -> Tensor:
        return apply("not", self)

    def __abs__(self) -> Tensor:
        return apply("abs", self)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return self.type.ndim

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def kind(self) -> str:
        return kind_of(self.dtype)

    @property
    def spelling(self) -> str:
        return syntax.tensor_type(self.shape, self.dtype)

    def convert(self, dtype: Any) -> Tensor:
        type = self.type.with_dtype(np.dtype(dtype))
        return self if type == self.type else simple("convert", [self], type)

    def bitcast(self, dtype: Any) -> Tensor:
        type = self.type.with_dtype(np.dtype(dtype))
        return self if type == self.type else simple("bitcast_convert", [self], type)


@dataclass
class Function:
    """What the blocks of one function share."""

    serials: Iterator[int] = field(default_factory=itertools.count)
    symbols: dict[Symbol, Tensor] = field(default_factory=dict)  # Each value's tensor.
    locations: dict[Location, str] = field(default_factory=dict)
    definitions: list[str] = field(default_factory=list)  # Of the functions that it calls.
    overrides: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    where: Location | None = None


class TextBlock:
    def __init__(
        self, function: Function, known: ChainMap[str, list[Tensor]], outer: TextBlock | None = None
    ) -> None:
        self.function, self.outer = function, outer
        self.known = known  # The results of the operations in sight, so that none is repeated.
        self.parameters: list[Tensor] = []
        self.lines: list[str] = []

    def parameter(self, type: ArrayType) -> Tensor:
        self.parameters.append(Tensor(f"%arg{next(self.function.serials)}", type))
        return self.parameters[-1]

    def finish(self, results: Sequence[Tensor], terminator: str = "stablehlo.return") -> None:
        types = ", ".join(result.spelling for result in results)
        self.lines.append(f"{terminator} {_names(results)} : {types}" if results else terminator)


_block: ContextVar[TextBlock] = ContextVar("block")


def current_block() -> TextBlock:
    return _block.get()


def current_function() -> Function:
    return _block.get().function


def overridable(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """A target's `overrides` may wrap this function, by name. The wrapper gets it first."""

    @functools.wraps(function)
    def chosen(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        own = current_function().overrides.get(function.__name__)
        result: _Result = own(function, *args, **kwargs) if own else function(*args, **kwargs)
        return result

    return chosen


@contextlib.contextmanager
def inside(block: TextBlock) -> Iterator[TextBlock]:
    token = _block.set(block)
    try:
        yield block
    finally:
        _block.reset(token)


def new_block(is_closed: bool = False) -> TextBlock:
    """The body of a reduction, a sort or a scatter is closed: it may use no outside value."""
    outer = _block.get()
    return TextBlock(outer.function, ChainMap() if is_closed else outer.known.new_child(), outer)


def region(
    types: Sequence[ArrayType], body: Callable[..., Sequence[Tensor]], is_closed: bool = False
) -> TextBlock:
    with inside(new_block(is_closed)) as block:
        block.finish(body(*map(block.parameter, types)))
    return block


def _names(tensors: Sequence[Tensor]) -> str:
    return ", ".join(tensor.name for tensor in tensors)


def _signature(operands: Sequence[Tensor], results: Sequence[ArrayType]) -> str:
    outputs = ", ".join(syntax.tensor_type(type.shape, type.dtype) for type in results)
    inputs = ", ".join(operand.spelling for operand in operands)
    return f"({inputs}) -> {outputs if len(results) == 1 else f'({outputs})'}"


def _append(lines: list[str], types: Sequence[ArrayType], is_pure: bool = True) -> list[Tensor]:
    block, function = _block.get(), current_function()
    # Types that differ may print alike, with `?`.
    key = f"{lines[0]}{types}" if is_pure and len(lines) == 1 else ""
    if key in block.known:
        return block.known[key]
    results = [Tensor(f"%{next(function.serials)}", type) for type in types]
    if key:
        block.known[key] = results
    if results:
        lines[0] = f"{_names(results)} = {lines[0]}"
    if where := function.where:
        alias = function.locations.setdefault(where, f"#loc{len(function.locations)}")
        lines[-1] += f" loc({alias})"
    block.lines += lines
    return results


@overridable
def simple(name: str, operands: Sequence[Tensor], result: ArrayType, suffix: str = "") -> Tensor:
    """An operation in its short form: `stablehlo.name operands suffix : types`."""
    text = f"stablehlo.{name} {_names(operands)}{suffix} : {_signature(operands, [result])}"
    return _append([text], [result])[0]


@overridable
def operation(
    name: str,
    operands: Sequence[Tensor],
    results: Sequence[ArrayType],
    attributes: str = "",
    regions: Sequence[TextBlock] = (),
    is_pure: bool = True,
) -> list[Tensor]:
    """Any operation, in MLIR's generic form. `name` is StableHLO's unless it has a dialect."""
    lines = [f'"{name if "." in name else f"stablehlo.{name}"}"({_names(operands)})']
    for position, block in enumerate(regions):
        lines[-1] += ", {" if position else " ({"
        if block.parameters:
            typed = (f"{tensor.name}: {tensor.spelling}" for tensor in block.parameters)
            lines.append(f"^bb0({', '.join(typed)}):")
        lines += [*(f"  {line}" for line in block.lines), "}"]
    lines[-1] += (")" if regions else "") + (f" {{{attributes}}}" if attributes else "")
    lines[-1] += f" : {_signature(operands, results)}"
    return _append(lines, results, is_pure)


@overridable
def constant(value: Any, dtype: Any = None) -> Tensor:
    array = np.asarray(value, dtype)
    spelling = syntax.tensor_type(array.shape, array.dtype)
    text = f"stablehlo.constant {syntax.dense(array)} : {spelling}"
    return _append([text], [ArrayType(array.shape, array.dtype)])[0]


def scalar(dim: Dim) -> Tensor:
    """A dimension's value, as an int64."""
    if isinstance(dim, int):
        return constant(dims.wrapped(dim), INDEX)
    terms = []
    for monomial, factor in dim.terms:
        factors = [*map(_atom, monomial), *([] if monomial and factor == 1 else [scalar(factor)])]
        terms.append(functools.reduce(Tensor.__mul__, factors))
    return functools.reduce(Tensor.__add__, terms)


def _atom(atom: dims.Atom) -> Tensor:
    if not isinstance(atom, Application):
        return current_function().symbols[atom]
    left, right = scalar(atom.left), scalar(atom.right)
    if atom.name != "floordiv":
        return apply(f"{atom.name}imum", left, right)
    if dims.nonnegative(atom.right - 1):
        return left / right - (left % right < 0).convert(INDEX)
    return floor_divide(left, right)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """Of signed integers, as in NumPy. StableHLO leaves `a / 0` and `lowest / -1` open."""
    is_special = b.equals(0) | b.equals(-1)
    divisor = where(is_special, 1, b)
    rest = a % divisor
    rounds_down = rest.differs(0) & (rest < 0).differs(divisor < 0)  # Refinement folds no `xor`.
    return where(is_special, a * b, a / divisor - rounds_down.convert(a.dtype))


def is_static(shape: Sequence[Dim]) -> bool:
    return all(isinstance(size, int) for size in shape)


def vector(entries: Sequence[Dim | Tensor]) -> Tensor:
    """Sizes or positions, as the dynamic operations take them."""
    if all(isinstance(entry, int) for entry in entries):
        return constant(entries, INDEX)
    scalars = [entry if isinstance(entry, Tensor) else scalar(entry) for entry in entries]
    parts = [simple("reshape", [entry], ArrayType((1,), INDEX)) for entry in scalars]
    return simple("concatenate", parts, ArrayType((len(parts),), INDEX), ", dim = 0")


def broadcast(x: Tensor, shape: Sequence[Dim], axes: Sequence[int] | None = None) -> Tensor:
    """Repeat `x`, whose axes become `axes` (ascending, by default the last) or have size 1."""
    type = x.type.with_shape(tuple(shape))
    if type == x.type:
        return x
    axes = range(type.ndim - x.ndim, type.ndim) if axes is None else axes
    if is_static(shape):
        return simple("broadcast_in_dim", [x], type, f", dims = {syntax.listed(axes)}")
    kept = [at for at, axis in enumerate(axes) if x.shape[at] == shape[axis]]
    attributes = (
        f"broadcast_dimensions = {syntax.integers(axes)}, "
        f"known_nonexpanding_dimensions = {syntax.integers(kept)}, "
        f"known_expanding_dimensions = {syntax.integers(sorted({*range(x.ndim)} - {*kept}))}"
    )
    return operation("dynamic_broadcast_in_dim", [x, vector(shape)], [type], attributes)[0]


def full(type: ArrayType, element: Any = 0) -> Tensor:
    return broadcast(constant(element, type.dtype), type.shape)


def _common_shape(tensors: Sequence[Tensor]) -> Shape:
    columns = itertools.zip_longest(*(tensor.shape[::-1] for tensor in tensors), fillvalue=1)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)[::-1]


def aligned(*operands: Operand) -> list[Tensor]:
    """Broadcast as NumPy does. Numbers and dimensions take the first tensor's dtype."""
    dtype = next((item.dtype for item in operands if isinstance(item, Tensor)), INDEX)

    def lift(item: Operand) -> Tensor:
        if isinstance(item, Expr):
            return scalar(item).convert(dtype)
        return item if isinstance(item, Tensor) else constant(item, dtype)

    tensors = list(map(lift, operands))
    shape = _common_shape(tensors)
    return [broadcast(tensor, shape) for tensor in tensors]


@overridable
def apply(name: str, *operands: Operand) -> Tensor:
    """An elementwise operation whose result has its operands' type."""
    tensors = aligned(*operands)
    text = f"stablehlo.{name} {_names(tensors)} : {tensors[0].spelling}"
    return _append([text], [tensors[0].type])[0]


def compare(direction: str, a: Tensor, b: Operand) -> Tensor:
    a, b = aligned(a, b)
    return simple(f"compare {direction},", [a, b], a.type.with_dtype(BOOL))


def isnan(x: Tensor) -> Tensor:
    return x.differs(x)


def parts(z: Tensor) -> tuple[Tensor, Tensor]:
    type = z.type.with_dtype(np.dtype(z.dtype.char.lower()))
    return simple("real", [z], type), simple("imag", [z], type)


def joined(x: Tensor, y: Tensor) -> Tensor:
    return simple("complex", [x, y], x.type.with_dtype(np.dtype(x.dtype.char.upper())))


def where(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    choices = aligned(if_true, if_false)
    shape = _common_shape([condition, *choices])
    operands = [broadcast(tensor, shape) for tensor in (condition, *choices)]
    return simple("select", operands, operands[1].type)


def clip(x: Operand, low: Operand, high: Operand) -> Tensor:
    return apply("minimum", apply("maximum", x, low), high)
