"""The IREE back end. IREE is imported when it is first needed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numfuse.backends.portable.runner import Runner
from numfuse.errors import needs_extra
from numfuse.ir.devices import DeviceArray
from numfuse.ir.graph import Graph
from numfuse.ir.standalone import Standalone

if TYPE_CHECKING:
    from numfuse.backends.iree.runtime import IREERuntime

# The driver that runs each target's code, unless another is chosen.
_DRIVERS = {
    "llvm-cpu": "local-sync",
    "cuda": "cuda",
    "hip": "hip",
    "metal": "metal",
    "vulkan": "vulkan",
}


class IREE:
    """Compiles with IREE for a `target`: "llvm-cpu", "cuda", "hip", "metal" or "vulkan".

    `driver` is the IREE driver or device URI that runs the code, such as "local-task" or
    "cuda://1". `flags` go to `iree-compile`, and replace numfuse's own of the same names.
    """

    __module__ = "numfuse.backends"

    stages = ("linalg",)

    def __init__(
        self,
        target: str = "llvm-cpu",
        driver: str | None = None,
        flags: Sequence[str] = (),
        fast_math: bool = False,
    ) -> None:
        if target not in _DRIVERS:
            raise ValueError(f"unknown IREE target {target!r}: use one of {', '.join(_DRIVERS)}")
        if isinstance(flags, str):
            raise TypeError("`flags` must be a list of strings")
        self.target = target
        self.driver = driver or _DRIVERS[target]
        self.flags = tuple(flags)
        self.fast_math = fast_math

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.target, self.driver, self.flags, self.fast_math)

    def __repr__(self) -> str:
        return f"IREE(target={self.target!r}, driver={self.driver!r})"

    @functools.cached_property
    def _runtime(self) -> IREERuntime:
        with needs_extra("iree", "the IREE back end"):
            from numfuse.backends.iree.compiler import Compiler
            from numfuse.backends.iree.runtime import IREERuntime
        return IREERuntime(Compiler(self.target, self.flags, self.fast_math), self.driver)

    def compile(self, graph: Graph) -> Runner:
        return self._runtime.compile(graph)

    def as_text(self, graph: Graph, stage: str) -> str:
        if stage not in self.stages:
            known = ", ".join(("graph", "optimized", *self.stages))
            raise ValueError(f"the IREE back end has no stage {stage!r}: use one of {known}")
        return self._runtime.compiler.linalg(graph)

    def put(self, array: Any) -> DeviceArray:
        return self._runtime.put(array)

    def holds(self, array: DeviceArray) -> bool:
        return self._runtime.holds(array)


def export_vmfb(function: Standalone, path: Path, backend: object) -> Path:
    """Compiling needs no device, so this works for any target."""
    own = backend if isinstance(backend, IREE) else IREE(fast_math=function.fast_math)
    path.write_bytes(own._runtime.compiler.exported(function))
    return path
