"""`from_stablehlo`, which makes a compiled function of a StableHLO module."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import numpy as np

from numfuse.api.decorator import jit
from numfuse.api.jit import Jitted
from numfuse.api.leaves import describe, type_error
from numfuse.dispatch.settings import disable_jit
from numfuse.frontend.containers import trees
from numfuse.frontend.trace import active
from numfuse.frontend.values.convert import fit, is_python_number, scalar_or_array, traced, value_of
from numfuse.ir.graph import Value

if TYPE_CHECKING:
    from numfuse.stablehlo.importing.program import TensorType


def from_stablehlo(text: str | bytes, /, *, entry: str = "main") -> Jitted[..., Any]:
    """A StableHLO module's function `entry`, which `jit` and the transforms accept.

    `text` may also be bytecode. The function takes an array for each parameter, named `arg0`,
    `arg1`, ..., and returns an array, or a tuple if there are several. It compiles itself when
    called. Needs the `xla` extra.
    """
    return imported(text, entry, "<stablehlo>")


def imported(source: str | bytes, entry: str, file: str) -> Jitted[..., Any]:
    """`file` names the source in messages."""
    if not isinstance(source, str | bytes):
        raise TypeError(f"from_stablehlo needs a module's text, not {type(source).__name__}")
    from numfuse.stablehlo.importing.module import read  # These load MLIR.
    from numfuse.stablehlo.importing.translation import Body

    block = read(source, entry, file)
    names = [f"arg{at}" for at in range(len(block.types))]

    def function(*args: Any) -> Any:
        if not active():
            with disable_jit(False):  # There is no other way to run it.
                return compiled(*args)
        if len(args) != len(names):
            listed = ", ".join(map(str, block.types))
            raise type_error(
                f"@{entry} takes {len(names)} arguments ({listed}), but was given {len(args)}",
                "pass the leaves of containers one by one, as in `f(*nf.tree.leaves(params), x)`",
            )
        arguments = map(_argument, args, block.types, (f"`{name}` of @{entry}" for name in names))
        results = tuple(map(scalar_or_array, Body(block, {})(*arguments)))
        return results[0] if len(results) == 1 else results

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    function.__name__ = function.__qualname__ = entry
    compiled = jit(function)
    compiled._has_plain_form = False
    return compiled


def _argument(item: Any, type: TensorType, name: str) -> Value:
    """Only a Python number is converted, and only to a dtype that NumPy would give it."""
    fits = bool(trees.number_kind(item))
    if fits and is_python_number(item):
        weak = traced(item).python_type(0)
        fits = not type.shape and np.result_type(weak, type.dtype) == type.dtype
    elif fits:
        found = traced(item)
        pairs = zip(found.dims, type.shape, strict=False)
        fits = (found.dtype, found.ndim) == (type.dtype, len(type.shape)) and all(
            size in (None, own) or not isinstance(own, int) for own, size in pairs
        )
    if not fits:
        hint = "pass a NumPy array of that dtype and shape: `np.asarray` converts one of JAX's"
        raise type_error(f"{name} must be {type}, not {describe(item)}", hint)
    value = value_of(item, type.dtype)
    sizes = zip(value.shape, type.shape, strict=True)
    shape = tuple(own if size is None else size for own, size in sizes)
    return fit(value, shape, f"{name} must be {type}")
