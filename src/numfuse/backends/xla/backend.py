"""The XLA back end. jaxlib is imported when it is first needed."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from numfuse.backends.portable.runner import Runner
from numfuse.errors import needs_extra
from numfuse.ir.devices import DeviceArray
from numfuse.ir.graph import Graph

if TYPE_CHECKING:
    from numfuse.backends.xla.runtime import XLARuntime


class XLA:
    """Compiles with XLA for a `platform`: "cpu", "cuda" or "tpu", by default the best installed.

    `device` is a position among this process's devices of that platform.
    """

    __module__ = "numfuse.backends"

    stages = ("hlo", "optimized_hlo")

    def __init__(self, platform: str | None = None, device: int = 0, fast_math: bool = False):
        self.platform = platform
        self.device = device
        self.fast_math = fast_math

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.platform, self.device, self.fast_math)

    def __repr__(self) -> str:
        return f"XLA(platform={self.platform!r}, device={self.device})"

    @functools.cached_property
    def _runtime(self) -> XLARuntime:
        with needs_extra("xla", "the XLA back end"):
            from numfuse.backends.xla.runtime import XLARuntime
        return XLARuntime(self.platform, self.device, self.fast_math)

    def compile(self, graph: Graph) -> Runner:
        return self._runtime.compile(graph)

    def as_text(self, graph: Graph, stage: str) -> str:
        if stage not in self.stages:
            known = ", ".join(("graph", "optimized", *self.stages))
            raise ValueError(f"the XLA back end has no stage {stage!r}: use one of {known}")
        return self._runtime.as_text(graph, is_optimised=stage == "optimized_hlo")

    def put(self, array: Any) -> DeviceArray:
        return self._runtime.put(array)

    def holds(self, array: DeviceArray) -> bool:
        return self._runtime.holds(array)
