"""How NumPy dtypes and their values are spelled in LLVM."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.llvm.lines import LineBuilder, vector_type
from numfuse.ir.types import is_bfloat16

_INDEX = ir.IntType(32)


def component_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of the real part."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


@functools.cache
def memory_type(dtype: np.dtype[Any]) -> ir.Type:
    """The type of an array element; for a complex dtype, of each of its two parts."""
    dtype = component_dtype(dtype)
    if dtype == np.float32:
        return ir.FloatType()
    if dtype == np.float64:
        return ir.DoubleType()
    return ir.IntType(8 * dtype.itemsize)


@functools.cache
def register_type(dtype: np.dtype[Any], lanes: int) -> ir.Type:
    """The type of a value: bool is i1, a 16-bit float its bits, and complex {real, imag}."""
    element = ir.IntType(1) if dtype.kind == "b" else memory_type(dtype)
    part = with_lanes(element, lanes)
    return ir.LiteralStructType([part, part]) if dtype.kind == "c" else part


def with_lanes(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else vector_type(element, lanes)


def lane_count(llvm_type: ir.Type) -> int:
    if isinstance(llvm_type, ir.LiteralStructType):
        llvm_type = llvm_type.elements[0]
    return int(llvm_type.count) if isinstance(llvm_type, ir.VectorType) else 1


def constant(value: Any, dtype: np.dtype[Any], lanes: int) -> ir.Constant:
    """`value` in every lane. Integers wrap around and floats are rounded to `dtype`."""
    llvm_type = register_type(dtype, lanes)
    if dtype.kind == "c":
        parts = np.real(value), np.imag(value)
        return ir.Constant(llvm_type, [constant(p, component_dtype(dtype), lanes) for p in parts])
    scalar = ir.Constant(register_type(dtype, 1), _literal(value, dtype))
    return scalar if lanes == 1 else llvm_type(f"splat ({scalar})")


def integer_vector(numbers: Iterable[int], element: ir.Type) -> ir.Constant:
    name = str(element)
    items = [f"{name} {int(number)}" for number in numbers]
    return vector_type(element, len(items))(f"<{', '.join(items)}>")


def _literal(value: Any, dtype: np.dtype[Any]) -> int | float:
    if dtype.kind == "b":
        return int(bool(value))
    if dtype.kind in "iu":
        return int(value) % (1 << 8 * dtype.itemsize)
    if type(value) is float and dtype.itemsize == 8:
        return value
    with np.errstate(all="ignore"):
        rounded = np.asarray(dtype.type(value))
    is_bits = dtype == np.float16 or is_bfloat16(dtype)
    return int(rounded.view(np.uint16)) if is_bits else float(rounded)


def pair(builder: ir.IRBuilder, real: ir.Value, imag: ir.Value) -> ir.Value:
    """The complex struct with these parts."""
    empty = ir.Constant(ir.LiteralStructType([real.type, imag.type]), ir.Undefined)
    return builder.insert_value(builder.insert_value(empty, real, 0), imag, 1)


def splat(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    """A scalar, which may be complex, repeated in every lane."""
    if lanes == 1:
        return value
    if isinstance(value.type, ir.LiteralStructType):
        real, imag = (splat(builder, builder.extract_value(value, i), lanes) for i in (0, 1))
        return pair(builder, real, imag)
    if isinstance(value, ir.Constant):
        return vector_type(value.type, lanes)(f"splat ({value.type} {value.get_reference()})")
    empty = vector_type(value.type, lanes)(ir.Undefined)
    first = builder.insert_element(empty, value, _INDEX(0))
    zeros = vector_type(_INDEX, lanes)(None)
    return builder.shuffle_vector(first, empty, zeros)


def mangle(llvm_type: ir.Type) -> str:
    """The type as it appears in the name of an overloaded intrinsic."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{mangle(llvm_type.element)}"
    if isinstance(llvm_type, ir.PointerType):
        return f"p{llvm_type.addrspace}"
    return str(llvm_type.intrinsic_name)


def intrinsic(
    builder: ir.IRBuilder, name: str, result_type: ir.Type, operands: Sequence[ir.Value]
) -> ir.Value:
    """Call an overloaded intrinsic, named with or without "llvm." and without type suffixes.

    The name is suffixed with each distinct type in the signature, which keeps overloads apart.
    Where an intrinsic is overloaded on fewer types, LLVM's parser drops the surplus.
    """
    operand_types = [operand.type for operand in operands]
    signature = [t for t in (result_type, *operand_types) if not isinstance(t, ir.VoidType)]
    suffixes = dict.fromkeys(mangle(llvm_type) for llvm_type in signature)
    symbol = ".".join(["llvm", name.removeprefix("llvm."), *suffixes])
    function = builder.module.globals.get(symbol)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result_type, operand_types), symbol)
    if isinstance(builder, LineBuilder):
        return builder.call_function(function, result_type, operands)
    return builder.call(function, operands)
