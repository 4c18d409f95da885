"""Captures a function once, as a region that can be differentiated, batched or compiled apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from numfuse.frontend.control.subgraphs import Subgraph
from numfuse.frontend.trace import current
from numfuse.ir.graph import Node, Region, Value
from numfuse.ir.rewrite import Cloner
from numfuse.ops.effects import HostCall, Snapshot


class _Detacher(Cloner):
    """Snapshots speak of the caller's state, which the region leaves as it is."""

    def __init__(self, is_quiet: bool) -> None:
        super().__init__()
        self.is_quiet = is_quiet

    def visit(self, node: Node) -> Sequence[Value]:
        is_output = isinstance(node.op, HostCall) and not node.results
        if isinstance(node.op, Snapshot) or (self.is_quiet and is_output):
            return []
        return super().visit(node)


def _captured(function: Callable[..., Sequence[Value]], like: Sequence[Value]) -> Subgraph:
    subgraph = Subgraph()
    parameters = list(map(subgraph.parameter, like))
    with current().exceptions.suspended():
        subgraph.capture(lambda: (function(*parameters), None))
    return subgraph


def _detached(subgraph: Subgraph, is_quiet: bool) -> Region:
    old = subgraph.region
    own = Region(old.parameters, old.nodes, subgraph.outputs)
    return _Detacher(is_quiet).region(own)


def callee(function: Callable[..., Sequence[Value]], like: Sequence[Value], what: str) -> Region:
    """For calls that take the place of the function's own, which must then change nothing."""
    subgraph = _captured(function, like)
    subgraph.require_no_changes(what)
    return _detached(subgraph, is_quiet=False)


def model(function: Callable[..., Sequence[Value]], like: Sequence[Value]) -> Region:
    """For calls that only a derivative needs. The function's changes and output are dropped."""
    return _detached(_captured(function, like), is_quiet=True)


def quiet(region: Region) -> Region:
    """A `callee` as a `model`."""
    return _Detacher(is_quiet=True).region(region)
