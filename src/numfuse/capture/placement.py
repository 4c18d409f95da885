"""Makes each new container in the form that earlier attempts have chosen: see `tracing.roles`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from numfuse.capture.prelude.sequences import GrowingList
from numfuse.tracing import containers, roles
from numfuse.tracing.host import call_host, itself
from numfuse.tracing.roles import Form
from numfuse.tracing.trace import Site, current, tick


def call_placing(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call in the user's code."""
    since = tick()
    return placed(current().call(function, *args, **kwargs), None, since)


def placed(item: Any, label: Hashable, since: int) -> Any:
    """What takes the place of `item`, if that is a container made after the time `since`."""
    trace = current()
    if trace.birth(item) < since or id(item) in trace.origins:
        return item
    is_plain = containers.is_container(item) and not isinstance(item, containers.Standin)
    if not is_plain or not containers.is_mutable(type(item)):
        return item
    return placed_at(item, roles.birth_site((label, type(item).__name__)))


def placed_at(item: Any, site: Site) -> Any:
    trace = current()
    role, sites = trace.plan.roles.get(site), frozenset([site])
    trace.origins[id(item)] = sites
    if role is None or role.form is Form.PLAIN:
        return item
    if role.form is Form.HOST:
        roles.hold(item, None)
        made = call_host(f"the {type(item).__name__} made here", itself, (item,), {})
        made.example, made.is_certain = containers.blank(containers.split(item)[0]), True
        return made
    stack = GrowingList(role, type(item), getattr(item, "maxlen", None))
    trace.origins[id(stack)] = sites
    stack.push(list(item))
    return stack
