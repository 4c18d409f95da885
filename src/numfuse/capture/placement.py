"""Makes each new container in the form that earlier attempts have chosen: see `tracing.roles`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from numfuse.capture.prelude.sequences import GrowingList
from numfuse.tracing import containers, copies, roles
from numfuse.tracing.host import call_host, itself
from numfuse.tracing.roles import Form
from numfuse.tracing.trace import Site, current, tick
from numfuse.tracing.tracers import Choice


def call_placing(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call in the user's code."""
    since = tick()
    return placed(current().call(function, *args, **kwargs), None, since)


def placed(item: Any, label: Hashable, since: int) -> Any:
    """What takes the place of `item`, if that is a container made after the time `since`."""
    trace = current()
    options = item.options if isinstance(item, Choice) and item.birth > since else [item]
    new = [
        option
        for option in options
        if trace.birth(option) > since and not trace.origins.get(id(option))
        if containers.is_container(option) and containers.is_mutable(type(option))
        if not isinstance(option, containers.Standin)
    ]
    if not new:
        return item
    site = roles.birth_site((label, type(new[0]).__name__))
    made = {id(option): placed_at(option, site) for option in new}
    if isinstance(item, Choice):
        return Choice(item.tag, [made.get(id(option), option) for option in options])
    return made[id(item)]


def placed_at(item: Any, site: Site) -> Any:
    trace = current()
    role, sites = roles.planned(site), frozenset([site])
    trace.origins[id(item)] = sites
    if role is None or role.form is Form.PLAIN:
        return item
    if role.form is Form.HOST:
        copies.hold(item, None)
        made = call_host(f"the {type(item).__name__} made here", itself, (item,), {})
        made.example, made.is_certain = containers.blank(containers.split(item)[0]), True
        return made
    stack = GrowingList(role, type(item), getattr(item, "maxlen", None))
    trace.origins[id(stack)] = sites
    stack.push(list(item))
    return stack
