"""What becomes of a list, dict or object that cannot be followed as a plain Python one.

Capture starts again, and makes it in another form. A list that changes at run time becomes a
stack of arrays. Failing that, the short loops around its changes are unrolled. Failing that, it
is a real object that only host calls touch, unless it can be a hash table.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from numfuse.errors import CaptureError
from numfuse.frontend.trace import HOOKS, Restart, Site, current, refuse
from numfuse.frontend.values.abstract_values import (
    AbstractValue,
    Same,
    Tree,
    Union,
    Unstorable,
    storing,
)
from numfuse.frontend.values.structures import Standin

SEQUENCES = (list, collections.deque)
TABLES = (dict, set, collections.defaultdict, collections.Counter)
_MOST_WIDENINGS = 8  # A class that the function itself defines is a new one in each attempt.


class Form(enum.Enum):
    DYNAMIC = enum.auto()
    PLAIN = enum.auto()
    HOST = enum.auto()


@dataclass(eq=False)
class Representation:
    """The form of the containers that are made at some sites, and the need that chose it."""

    form: Form
    need: CaptureError
    item: AbstractValue = None  # What a stack holds.
    key: Any = None  # For the entries of a hash table, the form of its keys.
    widenings: int = 0
    is_guess: bool = False  # Whether `item` is only another role's, and no item has been seen.

    def admit(self, items: Collection[Any]) -> bool:
        """Let a stack hold these items too. Returns whether the role has changed."""
        try:
            wider = storing(None if self.is_guess else self.item, items) or self.item
        except Unstorable:
            need = refuse(
                "a list that changes at run time holds something other than numbers, arrays and "
                "containers of them",
                "keep the numbers in the list, and make the rest after the compiled call",
            )
            self.give_up(need)
            return True
        self.is_guess &= not items
        if wider == self.item:
            return False
        self.item, self.widenings = wider, self.widenings + 1
        if self.widenings > _MOST_WIDENINGS:
            self.give_up(self.need)
        return True

    def give_up(self, need: CaptureError) -> Restart:
        self.form, self.need = Form.PLAIN, need
        return Restart()


class InputSite(NamedTuple):
    """A container among the inputs: where the walk meets it, and a hash of what came before."""

    position: int
    context: int


def birth_site(label: Hashable) -> Site:
    """Names the container that is being made now, alike in every attempt."""
    frame: FrameType | None = sys._getframe(1)
    lines = []
    while frame:
        lines += [frame.f_lineno] * (HOOKS in frame.f_globals)
        frame = frame.f_back
    counts = current().scope.containers
    counts[label, *lines] += 1
    return (label, *lines, counts[label, *lines])


def planned(site: Any) -> Representation | None:
    """The role of a site. What one line makes again is guessed to be like the last that it made."""
    known = current().plan.roles
    if (
        site not in known
        and type(site[-1]) is int
        and (last := known.get((*site[:-1], site[-1] - 1)))
    ):
        known[site] = Representation(last.form, last.need, last.item, last.key, is_guess=True)
    return known.get(site)


def sites_of(container: object) -> frozenset[Site]:
    return current().origins.get(id(container), frozenset())


def _chosen(sites: Iterable[Site]) -> list[Representation]:
    known = current().plan.roles
    return list(dict.fromkeys(known[site] for site in sorted(sites, key=repr) if site in known))


def to_dynamic(container: object, need: CaptureError, items: Collection[Any]) -> bool:
    """Plan a stack for a plain list that will hold these items, unless that has been tried."""
    sites = sites_of(container)
    kinds = (list,) if any(isinstance(site, InputSite) for site in sites) else SEQUENCES
    if type(container) not in kinds or not sites or _chosen(sites):
        return False
    representation = Representation(Form.DYNAMIC, need)
    current().plan.roles.update(dict.fromkeys(sites, representation))
    if kinds == SEQUENCES:
        representation.admit(items)
    return True


def may_host(container: object) -> bool:
    sites, plan = sites_of(container), current().plan
    is_made_here = not any(isinstance(site, InputSite) for site in sites)
    may_be_table = plan.allows_tables and type(container) in TABLES and is_made_here
    return bool(sites) and (may_be_table or not plan.strict)


def to_host(container: object, need: CaptureError) -> BaseException:
    """What to raise so that Python keeps this container, or the refusal if it cannot."""
    if isinstance(container, Standin) and container.representation:
        return Representation.give_up(container.representation, need)
    sites = sites_of(container)
    if not may_host(container) or any(
        representation.form is Form.HOST for representation in _chosen(sites)
    ):
        return need
    hosting(container, need)()
    return Restart()


def hosting(container: object, need: CaptureError) -> Callable[[], None]:
    """What plans this container for Python, in this attempt or a later one."""
    hosted = dict.fromkeys(sites_of(container), Representation(Form.HOST, need))
    return functools.partial(current().plan.roles.update, hosted)


def reason(container: object, need: CaptureError) -> CaptureError:
    """Why this container is no stack, if it has been one. Otherwise `need`."""
    return next((representation.need for representation in _chosen(sites_of(container))), need)


def _list_sites(option: AbstractValue) -> frozenset[Site]:
    match option:
        case Tree(layout, _, sites) if issubclass(layout.cls, (*SEQUENCES, Standin)):
            return sites
        case Same(item) if isinstance(item, (*SEQUENCES, Standin)):
            return sites_of(item)
    return frozenset()


def unify(abstract: AbstractValue, need: Callable[[], CaptureError], is_loop: bool) -> bool:
    """Give one role to the lists that meet in one variable. Returns whether the plan changed."""
    options = abstract.options if isinstance(abstract, Union) else (abstract,)
    lists = [
        sites for option in options if isinstance(option, Tree) if (sites := _list_sites(option))
    ]
    is_growing = is_loop and len(lists) > 1  # As by `path = path + [point]`.
    met = map(_list_sites, options if is_loop or lists else ())
    sites = frozenset(site for found in met for site in found if not isinstance(site, InputSite))
    roles, known, changed = _chosen(sites), current().plan.roles, False
    if all(representation.form is Form.DYNAMIC for representation in roles) and (
        roles or (is_growing and sites)
    ):
        representation = roles[0] if roles else Representation(Form.DYNAMIC, need())
        others = [site for site, held in known.items() if held in roles[1:]]
        changed = any(known.get(site) is not representation for site in sites)
        known.update(dict.fromkeys([*sites, *others], representation))
    children = (
        child for option in options if isinstance(option, Tree) for child in option.children
    )
    return any([changed, *(unify(child, need, is_loop) for child in children)])


class Costly(BaseException):
    """Inside `cheaply`: a value depends on data, or on a loop that is too long to unroll."""

    def __init__(self, need: CaptureError) -> None:
        self.need = need


@contextlib.contextmanager
def cheaply(enabled: bool = True) -> Iterator[None]:
    """Around code that wants concrete values, for a caller that has another way."""
    trace = current()
    before, trace.objection = trace.objection, Costly if enabled else None
    try:
        yield
    finally:
        trace.objection = before


@contextlib.contextmanager
def else_hosted(container: object) -> Iterator[None]:
    """Around code that wants concrete values for the sake of this container."""
    try:
        with cheaply(
            may_host(container)
            or (isinstance(container, Standin) and bool(container.representation))
        ):
            yield
    except Costly as costly:
        raise to_host(container, costly.need) from None
