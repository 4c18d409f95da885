"""Writes the commonest instructions straight as text.

`llvmlite.ir` checks, names and prints each instruction in some thirty Python calls, which takes a
third as long as LLVM takes to compile it. LLVM's parser makes the same checks.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir

_POINTER = ir.PointerType()
_VOID = ir.VoidType()
_BIT = ir.IntType(1)
_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_numbers = itertools.count()
_LONGEST_BLOCK = 1000  # Instructions.


class _VectorType(ir.VectorType):  # type: ignore[misc]
    """Its constants are printed as they are given, with no object for each lane."""

    def wrap_constant_value(self, values: Any) -> Any:
        if values is None or values is ir.Undefined or isinstance(values, str):
            return values
        return super().wrap_constant_value(values)

    def format_constant(self, value: Any) -> Any:
        return value if isinstance(value, str) else super().format_constant(value)


_vector_types: dict[tuple[str, int], _VectorType] = {}


def vector_type(element: Any, lanes: int) -> Any:
    """Called with a string, it makes the constant that is written so."""
    if (key := (str(element), lanes)) not in _vector_types:
        _vector_types[key] = _VectorType(element, lanes)
    return _vector_types[key]


class Line(ir.Value):  # type: ignore[misc]
    """An instruction whose operands are already printed."""

    def __init__(self, block: Any, type: Any, opname: str, rest: str, flags: Iterable[str]) -> None:
        self.parent, self.type, self.opname, self.flags = block, type, opname, list(flags)
        self._rest = rest
        self._reference = f"%t{next(_numbers)}"

    def get_reference(self) -> str:
        return self._reference

    def set_metadata(self, name: str, node: Any) -> None:
        self._rest += f", !{name} {node.get_reference()}"

    def __str__(self) -> str:
        result = "" if type(self.type) is ir.VoidType else f"{self._reference} = "
        return f"{result}{self.opname} {' '.join(self.flags)} {self._rest}"


def _typed(value: Any) -> str:
    return f"{value.type!s} {value.get_reference()}"


def _aligned(align: int | None) -> str:
    return f", align {align}" if align else ""


def _binary(opname: str) -> Callable[..., Line]:
    def method(
        self: LineBuilder, left: Any, right: Any, name: str = "", flags: Iterable[str] = ()
    ) -> Line:
        return self._line(left.type, opname, f"{_typed(left)}, {right.get_reference()}", flags)

    return method


def _cast(opname: str) -> Callable[..., Any]:
    def method(self: LineBuilder, value: Any, type: Any) -> Any:
        if value.type == type:
            return value
        return self._line(type, opname, f"{_typed(value)} to {type!s}")

    return method


class LineBuilder(ir.IRBuilder):  # type: ignore[misc]
    """An `IRBuilder` whose values have no names, and whose pointers are opaque."""

    def _line(self, type: Any, opname: str, rest: str, flags: Iterable[str] = ()) -> Line:
        self._insert(line := Line(self.block, type, opname, rest, flags))
        return line

    add, sub, mul, udiv, urem = map(_binary, ("add", "sub", "mul", "udiv", "urem"))
    fadd, fsub, fmul, fdiv = map(_binary, ("fadd", "fsub", "fmul", "fdiv"))
    and_, or_, xor, shl, lshr, ashr = map(_binary, ("and", "or", "xor", "shl", "lshr", "ashr"))
    trunc, zext, sext, bitcast = map(_cast, ("trunc", "zext", "sext", "bitcast"))

    def branch(self, target: Any) -> Any:
        assert not self.block.is_terminated
        self.block.terminator = self._line(_VOID, "br", f"label {target.get_reference()}")
        return self.block.terminator

    def fcmp_ordered(self, relation: str, left: Any, right: Any) -> Any:
        name = f"o{_RELATIONS[relation]}" if relation in _RELATIONS else relation
        return self._compare("fcmp", name, left, right)

    def load(self, pointer: Any, *, typ: Any, align: int | None = None) -> Any:
        return self._line(typ, "load", f"{typ!s}, ptr {pointer.get_reference()}{_aligned(align)}")

    def store(self, value: Any, pointer: Any, *, align: int | None = None) -> Any:
        rest = f"{_typed(value)}, ptr {pointer.get_reference()}{_aligned(align)}"
        return self._line(_VOID, "store", rest)

    def gep(
        self, pointer: Any, indices: Sequence[Any], *, source_etype: Any, inbounds: bool = False
    ) -> Any:
        rest = ", ".join([str(source_etype), _typed(pointer), *map(_typed, indices)])
        return self._line(_POINTER, "getelementptr", rest, ["inbounds"] if inbounds else ())

    def select(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        rest = f"{_typed(condition)}, {_typed(if_true)}, {_typed(if_false)}"
        return self._line(if_true.type, "select", rest)

    def _compare(self, opname: str, relation: str, left: Any, right: Any) -> Any:
        is_vector = isinstance(left.type, ir.VectorType)
        truth = vector_type(_BIT, left.type.count) if is_vector else _BIT
        return self._line(truth, opname, f"{relation} {_typed(left)}, {right.get_reference()}")

    def icmp_signed(self, relation: str, left: Any, right: Any) -> Any:
        sign = "" if relation in ("==", "!=") else "s"
        return self._compare("icmp", sign + _RELATIONS[relation], left, right)

    def icmp_unsigned(self, relation: str, left: Any, right: Any) -> Any:
        sign = "" if relation in ("==", "!=") else "u"
        return self._compare("icmp", sign + _RELATIONS[relation], left, right)

    def extract_element(self, vector: Any, lane: Any) -> Any:
        rest = f"{_typed(vector)}, {_typed(lane)}"
        return self._line(vector.type.element, "extractelement", rest)

    def insert_element(self, vector: Any, item: Any, lane: Any) -> Any:
        rest = f"{_typed(vector)}, {_typed(item)}, {_typed(lane)}"
        return self._line(vector.type, "insertelement", rest)

    def shuffle_vector(self, left: Any, right: Any, picks: Any) -> Any:
        rest = f"{_typed(left)}, {_typed(right)}, {_typed(picks)}"
        return self._line(vector_type(left.type.element, picks.type.count), "shufflevector", rest)

    def call_function(self, callee: Any, result: Any, arguments: Iterable[Any]) -> Any:
        listed = ", ".join(map(_typed, arguments))
        return self._line(result, "call", f"{result!s} {callee.get_reference()}({listed})")

    def splat(self, scalar: Any, lanes: int) -> Any:
        """A vector with this value in every lane."""
        vector = vector_type(scalar.type, lanes)
        first = self._line(vector, "insertelement", f"{vector!s} undef, {_typed(scalar)}, i32 0")
        rest = f"{_typed(first)}, {vector!s} undef, <{lanes} x i32> zeroinitializer"
        return self._line(vector, "shufflevector", rest)

    def cut_long_block(self) -> None:
        """Go on in a new block if this one is long, as LLVM's schedulers take quadratic time.

        An empty `asm goto` ends it. That is no instruction, and no pass merges blocks across it.
        """
        if len(self.block.instructions) > _LONGEST_BLOCK:
            following = self.append_basic_block("cut")
            jump = 'void asm sideeffect "", ""() memory(inaccessiblemem: readwrite) nounwind'
            rest = f"{jump} to label {following.get_reference()} []"
            self.block.terminator = self._line(_VOID, "callbr", rest)
            self.position_at_end(following)
