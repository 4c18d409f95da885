"""The back ends that `jit` can be given, and what it takes to write another."""

import pkgutil
from typing import TYPE_CHECKING

_HOMES = {
    "Backend": "backends.protocol",
    "CUDA": "backends.cuda.backend",
    "Device": "backends.protocol",
    "Executable": "backends.protocol",
    "IREE": "backends.iree.backend",
    "StableHLO": "backends.portable.base",
    "Unsupported": "errors",
    "XLA": "backends.xla.backend",
}
__all__ = ["CUDA", "IREE", "XLA", "Backend", "Device", "Executable", "StableHLO", "Unsupported"]

if TYPE_CHECKING:
    from numfuse.backends.cuda.backend import CUDA
    from numfuse.backends.iree.backend import IREE
    from numfuse.backends.portable.base import StableHLO
    from numfuse.backends.protocol import Backend, Device, Executable
    from numfuse.backends.xla.backend import XLA
    from numfuse.errors import Unsupported
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"numfuse.{_HOMES[name]}:{name}")
