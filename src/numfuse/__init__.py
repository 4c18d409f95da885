"""A compiler for ordinary NumPy code."""

# ruff: noqa: F405

import importlib
from typing import TYPE_CHECKING

from numfuse.backends import sources as _sources  # noqa: F401  (Before they can change.)

__version__ = "0.1.0"
__all__ = [
    "ArraySpec",
    "CaptureError",
    "DeviceArray",
    "HostCallWarning",
    "Mesh",
    "P",
    "RecompileWarning",
    "ShardedArray",
    "all_gather",
    "all_to_all",
    "axis_index",
    "backends",
    "check",
    "checkpoint",
    "cond",
    "custom_jvp",
    "custom_linear_solve",
    "custom_root",
    "custom_vjp",
    "device_put",
    "disable_jit",
    "fori_loop",
    "from_stablehlo",
    "grad",
    "guvectorize",
    "hessian",
    "host",
    "host_call",
    "implements",
    "is_compiling",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "nn",
    "optim",
    "pmap",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "profile",
    "psum",
    "psum_scatter",
    "random",
    "scan",
    "shard_map",
    "stop_gradient",
    "tree",
    "value_and_grad",
    "vectorize",
    "vjp",
    "vmap",
    "while_loop",
    "with_sharding_constraint",
]

if TYPE_CHECKING:
    from numfuse import backends, nn, optim, random, tree
    from numfuse.api.public import *  # noqa: F403
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # These load together, so that no first call waits for one that its function uses.
        public = importlib.import_module(f"{__name__}.api.public")
        globals().update({each: getattr(public, each) for each in public.__all__})
        if name in public.__all__:
            return globals()[name]
        return importlib.import_module(f"{__name__}.{name}")

    def __dir__():
        return sorted({*globals(), *__all__})
