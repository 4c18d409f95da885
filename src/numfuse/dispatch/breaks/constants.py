"""Keeps a small region from being compiled for constants that its next run will not have.

    for n in range(80):
        words = text[n : 2 * n].split()    # Capture needs `n` itself, which each trip changes.
        for word in words: ...             # It reads a short list item by item, for one length.

Each run would compile again, and when that site had given up, so would the next. So what one site
learns of a list holds for all the sites of its function.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from numfuse.errors import CaptureError
from numfuse.frontend.boundary.inputs import FEWEST_PACKED
from numfuse.frontend.boundary.signature import FlatInputs
from numfuse.frontend.decisions import Topic
from numfuse.frontend.program import Program
from numfuse.frontend.rewrite.scopes import Names, bound_names, own_nodes

_MOST_LENGTHS = 2


class Constants:
    def __init__(self, function: ast.FunctionDef) -> None:
        self._function = function
        self._lengths: dict[str, set[int]] = {}  # By variable, those that have been compiled in.

    def has_new_length(self, parameters: Sequence[str], args: Sequence[Any]) -> bool:
        """Whether a list has another length again. The parameters name the last arguments."""
        return any(
            type(item) in (list, tuple)
            and len(item) < FEWEST_PACKED
            and len(self._lengths.get(name, set()) - {len(item)}) >= _MOST_LENGTHS
            for name, item in zip(parameters[::-1], args[::-1], strict=False)
        )

    def admit(
        self, program: Program, flat: FlatInputs, parameters: Sequence[str], first: ast.stmt
    ) -> None:
        """Raises the need that made a constant of the variable of the loop around `first`."""
        counters, needs = self._counters(first), program.decisions[Topic.SPECIALISED]
        leaves = {one.position: one.leaf for one in program.guards.specialised}
        end = len(program.names) - len(program.guards.reads)
        for at, name in enumerate(parameters, end - len(parameters)):
            need = needs.get(leaves.get(at))
            if name in counters and isinstance(need, CaptureError):
                raise need
            if type(item := flat.items[at]) in (list, tuple) and item:
                if len(program.positions_under(range(at, at + 1))) > len(item):
                    self._lengths.setdefault(name, set()).add(len(item))

    def _counters(self, statement: ast.stmt) -> Names:
        loops = (node for node in own_nodes(self._function.body) if isinstance(node, ast.For))
        around = [loop for loop in loops if statement in loop.body]
        return bound_names(loop.target for loop in around)
