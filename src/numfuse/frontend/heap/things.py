"""Makes the real lists or objects of a pool, as far as the caller can reach them.

Things may hold one another, so each is first made blank, and waits in a queue to be filled. Filling
one batch asks for the next, as in a breadth-first search, and so garbage is never built. A long
chain would take a batch for each link, so once the batches have cost enough, all the rest is one.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.values.reconstruction import Run
from numfuse.ir.types import BOOL, Array

Filler = Callable[[Run, list[Any], Array], None]  # Given blanks and their handles.
_BATCH = 256  # As many things take several times as long to make as a batch does to start.
_QUEUE = -1  # Its key among what a run has built.


class Things:
    """Those of one pool in one run. `real` are the first of them, which exist already."""

    def __init__(self, cls: Any, count: int, real: Sequence[Any], fill: Filler) -> None:
        self._cls, self._fill = cls, fill
        # An option that is not taken has the handle 0, even if there are no rows.
        self._made = [*real, *[None] * (count - len(real) + 1)]
        self._is_missing = np.ones(count + 1, BOOL)
        self._is_missing[: len(real)] = self._is_missing[count] = False
        self._batches = count // _BATCH

    def take(self, run: Run, handles: Array) -> list[Any]:
        if len(new := handles[self._is_missing[handles]]):
            self._batches -= 1
            new = np.unique(new) if self._batches > 0 else np.flatnonzero(self._is_missing)
            self._is_missing[new] = False
            blanks = list(map(self._cls.__new__, itertools.repeat(self._cls, len(new))))
            collections.deque(map(self._made.__setitem__, new.tolist(), blanks), maxlen=0)
            self._enqueue(run, blanks, new)
        return list(map(self._made.__getitem__, handles.tolist()))

    def _enqueue(self, run: Run, blanks: list[Any], handles: Array) -> None:
        queue = run.built.setdefault(_QUEUE, collections.deque())
        queue.append((self._fill, blanks, handles))
        if len(queue) == 1:  # Otherwise a caller is working through it.
            while queue:
                fill, *batch = queue[0]
                fill(run, *batch)
                queue.popleft()
