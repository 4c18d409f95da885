"""MLIR's types and attributes as Python values."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.errors import CaptureError, needs_extra
from numfuse.ir.types import BOOL, Array, DType
from numfuse.stablehlo.importing.program import TensorType

with needs_extra("xla", "importing StableHLO"):
    importlib.import_module("jax")  # So that it is the one which the message names.
    import ml_dtypes
    from jax.extend.mlir import ir
    from jax.extend.mlir.dialects import stablehlo

_DTYPES: dict[str, Any] = {
    "i1": bool,
    "bf16": ml_dtypes.bfloat16,
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"complex<f{bits}>": f"complex{2 * bits}" for bits in (32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "index": "int64",
}
_RECORDS = {
    "#stablehlo.conv<": stablehlo.ConvDimensionNumbers,
    "#stablehlo.dot<": stablehlo.DotDimensionNumbers,
    "#stablehlo.gather<": stablehlo.GatherDimensionNumbers,
    "#stablehlo.scatter<": stablehlo.ScatterDimensionNumbers,
}
_ENUMERATION = re.compile(r"#(?:stablehlo|chlo)<\w+ (\w+)>")
_LITERAL = re.compile(r"\b(dense|dense_resource)<([^>]*)>")
_TOKEN = TensorType((), BOOL, "i1")  # Effects are ordered without it, so it is only a placeholder.


def leaf_types(type: Any) -> list[TensorType]:
    if isinstance(type, ir.TupleType):
        return [leaf for at in range(type.num_types) for leaf in leaf_types(type.get_type(at))]
    if isinstance(type, ir.RankedTensorType) and (element := str(type.element_type)) in _DTYPES:
        shape = tuple(size if size >= 0 else None for size in type.shape)
        return [TensorType(shape, np.dtype(_DTYPES[element]), element)]
    if str(type) == "!stablehlo.token":
        return [_TOKEN]
    raise CaptureError(
        f"the StableHLO type `{type}` is not supported",
        hint="use ranked tensors of booleans, integers of 8 to 64 bits, or floats of 16 to 64 bits",
    )


def decoded(attribute: Any) -> Any:
    """A number, string, list or dict. What has no such form stays as its text."""
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.FlatSymbolRefAttr):
        return attribute.value
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="replace")
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return list(attribute)
    if isinstance(attribute, ir.DenseIntElementsAttr) and "index" not in str(attribute.type):
        return np.array(attribute).tolist()
    if isinstance(attribute, ir.ArrayAttr):
        return list(map(decoded, attribute))
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: decoded(entry.attr) for entry in attribute}
    text = str(attribute)
    for prefix, cls in _RECORDS.items():
        if text.startswith(prefix):
            fields = (name for name, field in vars(cls).items() if isinstance(field, property))
            return {name: getattr(cls(attribute), name) for name in fields}
    return match[1] if (match := _ENUMERATION.fullmatch(text)) else text


def contents(constant: Any, type: TensorType, resource: Callable[[str], bytes]) -> Array:
    """A constant's array, or the one element that it repeats."""
    shape: Any = type.shape
    if 0 in shape:
        return np.zeros((), type.dtype)
    if type.dtype.kind in "biuf" and type.element != "index":
        attribute = constant.attributes["value"]
        if isinstance(attribute, ir.DenseElementsAttr):
            array = np.asarray(attribute).view(type.dtype)  # Not `longlong`, but `int64`.
            return np.array(array[(0,) * array.ndim] if attribute.is_splat else array)
    # The bindings cannot give bfloat16 or complex elements, or resources, except as text.
    if not (match := _LITERAL.search(constant.get_asm(use_local_scope=True, assume_verified=True))):
        raise CaptureError("only `dense` and `dense_resource` constants are supported")
    kind, body = match.groups()
    if kind == "dense_resource":
        flat = np.frombuffer(resource(body), type.dtype)
    elif body.startswith('"0x'):
        flat = np.frombuffer(bytes.fromhex(body[3:-1]), type.dtype)
    else:
        part = np.zeros((), type.dtype).real.dtype
        words = re.findall(r"[^][(), ]+", body)
        flat = np.array([_number(word, part) for word in words], part).view(type.dtype)
    return flat.reshape(() if flat.size == 1 else shape)


def _number(word: str, dtype: DType) -> Any:
    if word.startswith("0x"):  # The bits of a float, such as a NaN.
        return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)[()]
    return int(word) if dtype.kind == "i" else float(word)
