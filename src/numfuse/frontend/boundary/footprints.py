"""What a function reads and changes outside itself.

Compiled code works on its own copies until it returns. So it may share nothing that changes with
a function that it calls in Python.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


class Name(NamedTuple):
    """A global, or an attribute of a class."""

    owner: int
    name: str


@dataclass
class Footprint:
    """Real arrays and containers, and `Name`s."""

    read: list[Any] = field(default_factory=list)
    changed: list[Any] = field(default_factory=list)

    def clashes(self, other: Footprint) -> Iterator[Any]:
        """The things of this one that both use, and one changes."""
        pairs = itertools.chain(
            itertools.product(self.read, other.changed), itertools.product(self.changed, other.read)
        )
        return (mine for mine, theirs in pairs if _are_shared(mine, theirs))


def _are_shared(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.may_share_memory(a, b)
    return a is b or (type(a) is type(b) is Name and a == b)
