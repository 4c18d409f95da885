"""Container representation: the form that each list, dict or object takes in compiled code.

At first a container is *plain*: a real Python one that holds tracers, and leaves no trace in the
graph. That fails when its layout depends on the run:

    kept = []
    for x in xs:
        if x > 0:
            kept.append(x)

The two sides of the `if` leave lists of different lengths, which have no join. So the site that
made `kept` is given another form, and capture starts again. The forms are tried in this order:

1. `DYNAMIC`: a dynamic list, which keeps its items in arrays.
2. `PLAIN` again, with the short loops around its changes unrolled.
3. `TABLE`: a hash table, for a dict or a set. Any other container is refused.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from numfuse.errors import CaptureError
from numfuse.frontend.decisions import Decision, Topic
from numfuse.frontend.trace import HOOKS, Site, current, refuse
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


class Form(enum.IntEnum):
    """In the order in which they are tried."""

    DYNAMIC = enum.auto()
    PLAIN = enum.auto()
    TABLE = enum.auto()


@dataclass(eq=False)
class Representation:
    """The form of the containers that are made at some sites, and the need that chose it."""

    form: Form
    need: CaptureError
    item: AbstractValue = None  # What a dynamic list holds.
    key: Any = None  # For the entries of a hash table, the form of its keys.
    widenings: int = 0
    is_guess: bool = False  # Whether `item` is only another site's, and no item has been seen.

    def admit(self, items: Collection[Any]) -> None:
        """Restart, unless a dynamic list can hold these items already."""
        self.widen(items)
        current().decisions.restart_if_changed()

    def widen(self, items: Collection[Any]) -> None:
        try:
            wider = storing(None if self.is_guess else self.item, items) or self.item
        except Unstorable:
            need = refuse(
                "a list that changes at run time holds something other than numbers, arrays and "
                "containers of them",
                "keep the numbers in the list, and make the rest after the compiled call",
            )
            return self._make_plain(need)
        self.is_guess &= not items
        if wider != self.item:
            self.item, self.widenings = wider, self.widenings + 1
            current().decisions.note("this dynamic list holds another kind of item")
            if self.widenings > _MOST_WIDENINGS:
                self._make_plain(self.need)

    def _make_plain(self, need: CaptureError) -> None:
        self.form, self.need = Form.PLAIN, need
        current().decisions.note("this container cannot be a dynamic list", need)

    def give_up(self, need: CaptureError) -> CaptureError:
        """Restart with a plain container in place of the dynamic list."""
        self._make_plain(need)
        current().decisions.restart_if_changed()
        return need

    def given_to(self, sites: Collection[Site]) -> Decision:
        return Decision(Topic.REPRESENTATION, sites, self.need, self)

    def replaces(self, old: Representation) -> bool:
        """Whether this is a step upward: a later form, or the merging of two dynamic lists."""
        return self.form > old.form or (self is not old and self.form is old.form is Form.DYNAMIC)


class InputSite(NamedTuple):
    """A container among the inputs: hashes of the way to it, and of the arguments' keys."""

    path: int
    signature: int


def birth_site(label: Hashable) -> Site:
    """Names the container that is being made now, alike in every attempt."""
    frame: FrameType | None = sys._getframe(1)
    lines = []
    while frame:
        if HOOKS in frame.f_globals:
            lines.append(frame.f_lineno)
        frame = frame.f_back
    counts = current().scope.containers
    counts[label, *lines] += 1
    return (label, *lines, counts[label, *lines])


def planned(site: Any) -> Representation | None:
    """That of a site. What one line makes again is guessed to be like the last that it made."""
    known = current().decisions.representations
    is_repeat = site not in known and type(site[-1]) is int
    if is_repeat and (last := known.get((*site[:-1], site[-1] - 1))):
        known[site] = Representation(last.form, last.need, last.item, last.key, is_guess=True)
    return known.get(site)


def sites_of(container: object) -> frozenset[Site]:
    return current().origins.get(id(container), frozenset())


def _chosen(sites: Iterable[Site]) -> list[Representation]:
    known = current().decisions.representations
    return list(dict.fromkeys(known[site] for site in sorted(sites, key=repr) if site in known))


def plan_dynamic(container: object, need: CaptureError, items: Collection[Any]) -> None:
    """Decide to make dynamic a list that will hold these items, unless that has been tried."""
    sites = sites_of(container)
    kinds = (list,) if any(isinstance(site, InputSite) for site in sites) else SEQUENCES
    if type(container) in kinds and sites and not _chosen(sites):
        chosen = Representation(Form.DYNAMIC, need)
        current().decisions.decide(chosen.given_to(sites))
        chosen.widen(items if kinds == SEQUENCES else ())


def to_dynamic(container: object, need: CaptureError, items: Collection[Any]) -> None:
    plan_dynamic(container, need, items)
    current().decisions.restart_if_changed()


def may_be_table(container: object) -> bool:
    sites = sites_of(container)
    is_made_here = bool(sites) and not any(isinstance(site, InputSite) for site in sites)
    return is_made_here and current().decisions.allows_tables and type(container) in TABLES


def to_last_form(container: object, need: CaptureError) -> CaptureError:
    """Restart with a dynamic list made plain, or a dict made a table. Or else return `need`."""
    if isinstance(container, Standin) and container.representation:
        return Representation.give_up(container.representation, need)
    if may_be_table(container):
        current().decisions.decide(as_table(container, need))
    current().decisions.restart_if_changed()
    return need


def as_table(container: object, need: CaptureError) -> Decision:
    return Representation(Form.TABLE, need).given_to(sites_of(container))


def reason(container: object, need: CaptureError) -> CaptureError:
    """Why this container is no dynamic list, if it has been one. Otherwise `need`."""
    return next((representation.need for representation in _chosen(sites_of(container))), need)


def _list_sites(option: AbstractValue) -> frozenset[Site]:
    match option:
        case Tree(layout, _, sites) if issubclass(layout.cls, (*SEQUENCES, Standin)):
            return sites
        case Same(item) if isinstance(item, (*SEQUENCES, Standin)):
            return sites_of(item)
    return frozenset()


def unify(abstract: AbstractValue, need: Callable[[], CaptureError], is_loop: bool) -> None:
    """Give one representation to the lists that meet in one variable."""
    options = abstract.options if isinstance(abstract, Union) else (abstract,)
    lists = [
        sites for option in options if isinstance(option, Tree) if (sites := _list_sites(option))
    ]
    is_growing = is_loop and len(lists) > 1  # As by `path = path + [point]`.
    met = map(_list_sites, options if is_loop or lists else ())
    sites = frozenset(site for own in met for site in own if not isinstance(site, InputSite))
    found, known = _chosen(sites), current().decisions.representations
    if all(one.form is Form.DYNAMIC for one in found) and (found or (is_growing and sites)):
        chosen = found[0] if found else Representation(Form.DYNAMIC, need())
        others = [site for site, held in known.items() if held in found[1:]]
        current().decisions.decide(chosen.given_to([*sites, *others]))
    for option in options:
        for child in option.children if isinstance(option, Tree) else ():
            unify(child, need, is_loop)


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
def else_last_form(container: object) -> Iterator[None]:
    """Around code that wants concrete values for the sake of this container."""
    is_dynamic = isinstance(container, Standin) and bool(container.representation)
    try:
        with cheaply(is_dynamic or may_be_table(container)):
            yield
    except Costly as costly:
        raise to_last_form(container, costly.need) from None
