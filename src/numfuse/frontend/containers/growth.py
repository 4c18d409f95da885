"""What a compiled function has learned about inputs whose length it changes.

Their contents would be part of the signature, so each call would compile again. A list is first
tried as a `Tail`, then as a dynamic list: see `boundary.passed_lists`. A container that can be
neither, and keeps coming back longer, is a graph break.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from numfuse.frontend.decisions import Decisions
from numfuse.frontend.trace import Site, current, refuse
from numfuse.frontend.values import representations
from numfuse.frontend.values.representations import InputSite, Representation

_MOST_LENGTHS = 2


class Growth:
    def __init__(self) -> None:
        self.representations: dict[Site, Representation] = {}
        # Whether attempts are drafts until one succeeds. Each growing list takes an attempt.
        self.drafts_first = False
        self._lengths: dict[Site, set[int]] = collections.defaultdict(set)
        self.first_keys: dict[InputSite, int] = {}  # A hash of those of each small dict or set.
        self.resizes = 0  # How many captures have resized an input.
        self._recalled = 0  # Those among them that another process made.

    def recall(self, resizes: int) -> None:
        self._recalled += resizes - self.resizes
        self.resizes = resizes

    def learn(self, decisions: Decisions) -> None:
        for site, representation in decisions.representations.items():
            if isinstance(site, InputSite):
                self.representations[site] = representation

    def note_length(self, site: Site, length: int) -> None:
        self._lengths[site].add(length)

    def note(self, resized: Sequence[tuple[Any, int]]) -> None:
        """After an attempt: these stand-ins have changed length, from the one given."""
        need = refuse("a container that is passed in grows with each call", "use an array")
        for container, _ in resized:
            representations.plan_dynamic(container, need, ())
        current().decisions.restart_if_changed()
        self.resizes += bool(resized)
        for container, length in resized:
            (site,) = representations.sites_of(container)
            self.note_length(site, length)
            lengths = len(self._lengths[site]) + self._recalled
            if lengths > _MOST_LENGTHS and current().decisions.may_break:
                raise need
