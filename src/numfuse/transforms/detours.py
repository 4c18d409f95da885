"""Refuses a derivative that might pass through Python, in at one call and out at another."""

from __future__ import annotations

from numfuse.errors import CaptureError
from numfuse.ir.graph import Node, Region, Value
from numfuse.ops.effects import HostCall


def _name(node: Node) -> str | None:
    """What a call is called, if it may keep or recall a number."""
    op = node.op
    return op.name if isinstance(op, HostCall) and op.may_remember else None


def require_no_detour(region: Region, varying: set[Value], useful: set[Value]) -> None:
    """No `useful` value may come from Python once Python has been handed a `varying` one."""
    keeper = None
    for node in region.nodes:
        # Order counts for nothing inside a node, since a loop's calls precede its next trip's.
        calls = list(filter(_name, [node, *node.nested]))
        given = [call for call in calls if not varying.isdisjoint(call.operands)]
        keeper = keeper or next(iter(given), None)
        for call in calls:
            if keeper and call not in given and not useful.isdisjoint(call.results):
                raise CaptureError(
                    f"cannot differentiate through `{_name(keeper)}`, which runs in Python: it "
                    f"may keep a value that `{_name(call)}` gives back",
                    keeper.location,
                    hint="keep the value in a variable or an array, or pass it through "
                    "`stop_gradient` if it is not read back",
                )
