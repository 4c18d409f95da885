"""Runs exported text as a stranger would: with jaxlib alone."""

import re

import jax
import numpy as np
from jax._src.interpreters.mlir import refine_polymorphic_shapes
from jax.extend import backend as clients
from jax.extend.mlir import ir
from jax.interpreters import mlir

from numfuse.stablehlo.exporting.syntax import tensor_type


def _for_these_shapes(text, module, arguments):
    """A module with no `?`, by StableHLO's own shape refinement."""
    signature = module.body.operations[0].type
    open_types, results = (
        ", ".join(map(str, side)) for side in (signature.inputs, signature.results)
    )
    fixed = [tensor_type(x.shape, x.dtype) for x in arguments]
    given, opened = ([f"%{letter}{at}" for at in range(len(fixed))] for letter in "ab")
    outputs = ", ".join(f"%c{at}" for at in range(len(signature.results)))
    lines = [f"func.func @main({', '.join(map('{}: {}'.format, given, fixed))}) -> ({results}) {{"]
    lines += map(
        "{} = stablehlo.convert {} : ({}) -> {}".format, opened, given, fixed, signature.inputs
    )
    lines += [f"{outputs} = call @open({', '.join(opened)}) : ({open_types}) -> ({results})"]
    lines += [f"return {outputs} : {results}", "}", "func.func private @open"]
    wrapped = ir.Module.parse(text.replace("func.func public @main", "\n".join(lines), 1))
    return refine_polymorphic_shapes(wrapped)


def run(text, *arguments):
    assert set(re.findall(r'^ *(?:%.*? = )?"?(\w+)\.\w+', text, re.M)) <= {"func", "stablehlo"}
    arguments, client = list(map(np.asarray, arguments)), clients.get_backend("cpu")
    with mlir.make_ir_context(), jax.enable_x64(True):
        module = ir.Module.parse(text)
        if "?x" in text:
            text = str(_for_these_shapes(text, module, arguments))
        devices = client.devices()[:1]
        executable = client.compile_and_load(text, devices, clients.get_compile_options(1, 1))
        return list(map(np.asarray, executable.execute(jax.device_put(arguments, devices[0]))))
