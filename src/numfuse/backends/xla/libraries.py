"""Linear algebra as JAX lowers it for a platform: LAPACK, cuSOLVER, or XLA's own algorithms."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.lax import linalg

from numfuse.ir.graph import Node, Primitive
from numfuse.ir.types import INDEX, ArrayType
from numfuse.ops.factorisations import SVD, Eigh
from numfuse.stablehlo.exporting.arrays import any_true
from numfuse.stablehlo.exporting.builder import Tensor, current_function, operation, where
from numfuse.stablehlo.exporting.control import branch
from numfuse.stablehlo.exporting.elementwise import function
from numfuse.stablehlo.exporting.host import on_host
from numfuse.stablehlo.exporting.lowering import Exporter, Rule


def _lu(a: Any) -> Sequence[Any]:
    factors, pivots, order = linalg.lu(a)
    return factors, pivots.astype(INDEX), order.astype(INDEX)


def _solve(a: Any, b: Any, lower: bool, unit: bool, transposed: bool) -> Sequence[Any]:
    flags = {"lower": lower, "unit_diagonal": unit, "transpose_a": transposed}
    return [linalg.triangular_solve(a, b, left_side=True, **flags)]


def _eigh(a: Any, lower: bool, vectors: bool) -> Sequence[Any]:
    eigenvectors, values = linalg.eigh(a, lower=lower, symmetrize_input=False)
    return [values, eigenvectors] if vectors else [values]


def _svd(a: Any, mode: str) -> Sequence[Any]:
    if mode == "values":
        return [linalg.svd(a, compute_uv=False)]
    left, values, right = linalg.svd(a, full_matrices=mode == "full")
    return values, left, right


_KERNELS: dict[str, Callable[..., Sequence[Any]]] = {
    "lu": _lu,
    "qr": lambda a, is_complete: linalg.qr(a, full_matrices=is_complete)[::-1],
    "cholesky": lambda a: [linalg.cholesky(a, symmetrize_input=False)],
    "triangular_solve": _solve,
    "eigh": _eigh,
    "svd": _svd,
}


@functools.lru_cache(256)
def _lowered(
    device: Any, name: str, types: tuple[ArrayType, ...], **options: Any
) -> tuple[str, list[ArrayType]]:
    """The text of the functions, and the types of `@main`'s results."""
    arguments = [jax.ShapeDtypeStruct(type.shape, type.dtype) for type in types]
    with jax.enable_x64(True), jax.default_device(device), jax.default_matmul_precision("highest"):
        lowered = jax.jit(functools.partial(_KERNELS[name], **options)).lower(*arguments)
    functions = "\n".join(lowered.as_text().strip().splitlines()[1:-1])
    return functions, [ArrayType(result.shape, result.dtype) for result in lowered.out_info]


def _call(device: Any, name: str, *operands: Tensor, **options: Any) -> list[Tensor]:
    text, types = _lowered(device, name, tuple(operand.type for operand in operands), **options)
    definitions = current_function().definitions
    prefix = f"{name}{len(definitions)}_"
    defined = "|".join(re.findall(r"func\.func \w+ @(\w+)", text))
    text = re.sub(rf"@(?=({defined})\()", f"@{prefix}", text)
    definitions.append(text.replace("func.func public", "func.func private"))
    return operation("func.call", operands, types, f"callee = @{prefix}main")


def kernels(device: Any) -> dict[str, Callable[..., list[Tensor]]]:
    return {name: functools.partial(_call, device, name) for name in _KERNELS}


def _iteration(lowering: Exporter, op: Primitive, node: Node) -> Sequence[Tensor]:
    """JAX reports a failure as NaN. What elements that are not finite give is left to NumPy."""
    (a,), target = lowering.operands(), lowering.target
    if 0 in a.shape or any(map(lowering.is_padded, node.operands[0].shape)):
        return on_host(lowering, op, node)
    is_finite = function(target, "isfinite", a)
    kernel = target.kernels[type(node.op).__name__.lower()]

    def on_device() -> list[Tensor]:
        values, *vectors = kernel(where(is_finite, a, 0), **op.attributes())
        failed = any_true(values.differs(values), [values.ndim - 1])
        return [values, *vectors, failed | any_true(~is_finite, [a.ndim - 2, a.ndim - 1])]

    if target.call_host is None:
        return on_device()
    return branch(lowering, any_true(~is_finite), [lambda: on_host(lowering, op, node), on_device])


RULES: dict[Any, Rule] = {Eigh: _iteration, SVD: _iteration}
