"""A compiler for ordinary NumPy code."""

from numfuse.api.control import cond, fori_loop, scan, while_loop
from numfuse.api.host import host_call
from numfuse.api.jit import jit
from numfuse.api.settings import disable_jit, is_compiling
from numfuse.capture.signature import ArraySpec
from numfuse.errors import CaptureError, HostCallWarning

__version__ = "0.1.0"
__all__ = [
    "ArraySpec",
    "CaptureError",
    "HostCallWarning",
    "cond",
    "disable_jit",
    "fori_loop",
    "host_call",
    "is_compiling",
    "jit",
    "scan",
    "while_loop",
]
