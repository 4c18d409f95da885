"""What a back end offers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from numfuse.ir.devices import DeviceArray
from numfuse.ir.graph import Graph
from numfuse.ir.types import Array


class Executable(Protocol):
    def __call__(self, arguments: Sequence[Array], /) -> Sequence[Array]:
        """Run the graph. Any number of threads may do so at once.

        The arguments are aligned arrays of exactly the parameters' types, and are C-ordered unless
        the back end is `Striding`. Only those in `Graph.writes` are written, and they are their
        results. The other results are new, writable, C-ordered arrays that share no memory.
        Another thread may own the elements that a graph passes on unchanged, so those are not
        stored to: see `ir.changes`.
        """


@runtime_checkable
class Backend(Protocol):
    def compile(self, graph: Graph, /) -> Executable:
        """Compile an optimised graph."""

    def as_text(self, graph: Graph, stage: str, /) -> str:
        """An optimised graph at one of this back end's stages. ValueError names the known ones."""


@runtime_checkable
class Device(Protocol):
    """A back end that can keep arrays between calls.

    Its executables may get arrays that it holds, and change those that are written in place. If
    one does, its results are such arrays too, except for those with no axes.
    """

    def put(self, array: Any, /) -> DeviceArray:
        """A copy of a C-ordered NumPy array, or another library's array through DLPack."""

    def holds(self, array: DeviceArray, /) -> bool: ...


@runtime_checkable
class Caching(Protocol):
    """A back end that remembers programs, and so can often do without the passes."""

    def compile_captured(
        self, captured: Graph, optimise: Callable[[], Graph], settings: str, /
    ) -> Executable:
        """Compile `optimise()`, which depends only on the captured graph and the settings."""


@runtime_checkable
class Unwinding(Protocol):
    """A back end that notes an exit's frame state on the exception: see `ir.exits`.

    The graphs of any other have no frame states, and a call that fails is replayed on the CPU.
    """

    unwinds: bool


@runtime_checkable
class Striding(Protocol):
    """A back end that works on views where they lie: see `Graph.strides`.

    Any other gets graphs without strides, and a dense copy of each view's elements.
    """

    follows_strides: bool
