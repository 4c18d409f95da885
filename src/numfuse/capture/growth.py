"""What a compiled function has learned about inputs whose length it changes.

Their contents would be part of the signature, so each call would compile again. A list is first
tried as a `Tail`. A container that is also read, and keeps coming back longer, is left to Python.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from numfuse.tracing import roles
from numfuse.tracing.roles import Form, InputSite, Role
from numfuse.tracing.trace import Plan, Restart, Site, refuse

_MOST_LENGTHS = 2


class Rewalk(BaseException):
    """The signature is to be taken differently, so the call begins again."""


class Growth:
    def __init__(self) -> None:
        self.roles: dict[Site, Role] = {}
        self.forms: dict[int, dict[int, Form]] = {}  # As `Walk` wants them.
        # Whether attempts are drafts until one succeeds. Each growing list takes an attempt.
        self.drafts_first = False
        self._lengths: dict[Site, set[int]] = collections.defaultdict(set)

    def learn(self, plan: Plan) -> None:
        is_stale = False
        for site, role in plan.roles.items():
            if isinstance(site, InputSite):
                self.roles[site] = role
                forms = self.forms.setdefault(site.position, {})
                is_stale |= forms.get(site.context, Form.PLAIN) is not role.form
                forms[site.context] = role.form
        if is_stale:
            raise Rewalk

    def note(self, resized: Sequence[tuple[Any, int]]) -> None:
        """After an attempt: these stand-ins have changed length, from the one given."""
        need = refuse("a container that is passed in grows with each call", "use an array")
        if any([roles.to_stack(container, need, ()) for container, _ in resized]):
            raise Restart
        for container, length in resized:
            (site,) = roles.sites_of(container)
            self._lengths[site].add(length)
            if len(self._lengths[site]) > _MOST_LENGTHS and roles.may_host(container):
                raise roles.to_host(container, need)
