"""A compiler for ordinary NumPy code."""

import importlib
from typing import TYPE_CHECKING

from numfuse.api.control import cond, fori_loop, scan, while_loop
from numfuse.api.custom import custom_jvp, custom_vjp
from numfuse.api.gradients import grad, jvp, value_and_grad, vjp
from numfuse.api.host import host_call
from numfuse.api.jacobians import hessian, jacfwd, jacrev
from numfuse.api.jit import jit
from numfuse.api.markers import checkpoint, stop_gradient
from numfuse.api.settings import disable_jit, is_compiling
from numfuse.api.vmap import vmap
from numfuse.capture.signature import ArraySpec
from numfuse.errors import CaptureError, HostCallWarning

__version__ = "0.1.0"
__all__ = [
    "ArraySpec",
    "CaptureError",
    "HostCallWarning",
    "checkpoint",
    "cond",
    "custom_jvp",
    "custom_vjp",
    "disable_jit",
    "fori_loop",
    "grad",
    "hessian",
    "host_call",
    "is_compiling",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "nn",
    "optim",
    "random",
    "scan",
    "stop_gradient",
    "tree",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]

if TYPE_CHECKING:
    from numfuse import nn, optim, random, tree
else:

    def __getattr__(name):
        if name in __all__:  # The rest are modules, which load when they are first used.
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
