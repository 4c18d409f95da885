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
2. `POOLED`: a reference, for a list or an object that changes once stored, or holds its like.
3. `PLAIN` again, with the short loops around its changes unrolled.
4. `TABLE`: a hash table, for a dict or a set. Any other container is refused.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from numfuse.errors import CaptureError
from numfuse.frontend.decisions import Decision, Topic
from numfuse.frontend.origins import is_users
from numfuse.frontend.trace import HOOKS, Site, current, refuse
from numfuse.frontend.values.abstract_values import (
    AbstractValue,
    Same,
    Tree,
    Union,
    Unstorable,
    storing,
)
from numfuse.frontend.values.structures import (
    Reference,
    Standin,
    has_only_attributes,
    is_container,
    is_mutable,
    split,
)
from numfuse.frontend.values.tracers import Choice

SEQUENCES = (list, collections.deque)
TABLES = (dict, set, collections.defaultdict, collections.Counter)
_MOST_COLUMNS = 32  # Each item of a plain list takes a column of the dynamic list that holds it.
_MOST_WIDENINGS = 8  # A class that the function itself defines is a new one in each attempt.


class Form(enum.IntEnum):
    """In the order in which they are tried."""

    DYNAMIC = enum.auto()
    POOLED = enum.auto()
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
    may_repeat: bool = False  # Whether a list or an object in it may be stored more than once.
    is_in_pool: bool = False  # Whether it is for a part of a pool.
    is_resized_in_loop: bool = False  # In a loop over such a list, which must then test its length.

    def admit(self, items: Collection[Any]) -> None:
        """Restart, unless a dynamic list can hold these items already."""
        self.widen(items)
        current().decisions.restart_if_changed()

    def widen(self, items: Collection[Any]) -> None:
        long = [item for item in items if type(item) is list and len(item) > _MOST_COLUMNS]
        if any([plan_dynamic(item, self.need, item) for item in long if _is_made_here(item)]):
            return None
        try:
            wider = storing(None if self.is_guess else self.item, items) or self.item
        except Unstorable:
            pool_linked(items, self.need)
            need = refuse(
                "a list that changes at run time holds something other than numbers, arrays and "
                "containers of them",
                "keep the numbers in the list, and make the rest after the compiled call",
            )
            return self._make_plain(need)
        self.is_guess &= not items
        if wider != self.item and pool_within(wider, self.need, self.is_in_pool, is_stored=True):
            return None
        if wider != self.item:
            self.item, self.widenings = wider, self.widenings + 1
            current().decisions.note("this dynamic list holds another kind of item")
            if self.widenings > _MOST_WIDENINGS:
                self._make_plain(self.need)

    def _make_plain(self, need: CaptureError) -> None:
        if self.is_in_pool or self.form is Form.POOLED:
            current().decisions.allows_pools = False
            return current().decisions.note("capture starts afresh, without pools", need)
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
        return self.form > old.form or (self is not old and self.form is old.form < Form.PLAIN)


@dataclass(eq=False)
class Pooled(Representation):
    """Its `parts` are the attributes of objects by name, or the items of lists under None."""

    cls: Any = list
    is_passed: bool = False  # Whether its first rows are the caller's lists.
    is_compared: bool = False  # Whether `is` has been asked of its things.
    parts: dict[str | None, Representation] = field(default_factory=dict)

    def part(self, name: str | None) -> Representation:
        if name not in self.parts:
            self.parts[name] = Representation(Form.DYNAMIC, self.need, is_in_pool=True)
        return self.parts[name]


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


def object_site(cls: type) -> Site:
    """Names the objects of this class that the running line makes, whoever has called it."""
    frame: FrameType | None = sys._getframe(1)
    while frame and HOOKS not in frame.f_globals:
        frame = frame.f_back
    return (frame and frame.f_lineno, cls.__module__, cls.__qualname__)


def planned(site: Any) -> Representation | None:
    """That of a site. What one line makes again is guessed to be like the last that it made."""
    known = current().decisions.representations
    is_repeat = site not in known and type(site[-1]) is int
    if is_repeat and (last := known.get((*site[:-1], site[-1] - 1))):
        guess = Representation(last.form, last.need, last.item, last.key, is_guess=True)
        known[site] = last if last.form is Form.POOLED else guess
    return known.get(site)


def sites_of(container: object) -> frozenset[Site]:
    return current().origins.get(id(container), frozenset())


def _chosen(sites: Iterable[Site]) -> list[Representation]:
    known = current().decisions.representations
    return list(dict.fromkeys(known[site] for site in sorted(sites, key=repr) if site in known))


def plan_dynamic(container: object, need: CaptureError, items: Collection[Any]) -> bool:
    """Decide to make dynamic a list that will hold these items. False if that has been tried."""
    sites = sites_of(container)
    kinds = (list,) if any(isinstance(site, InputSite) for site in sites) else SEQUENCES
    if type(container) in kinds and sites and not _chosen(sites):
        chosen = Representation(Form.DYNAMIC, need)
        current().decisions.decide(chosen.given_to(sites))
        chosen.widen(items if kinds == SEQUENCES else ())
        return True
    return False


def to_dynamic(container: object, need: CaptureError, items: Collection[Any]) -> None:
    plan_dynamic(container, need, items)
    current().decisions.restart_if_changed()


def _class_of(option: AbstractValue) -> Any:
    """Of a list or an object that is pooled, or that could be. Otherwise None."""
    if not isinstance(option, Tree):
        return None
    cls: Any = option.layout.cls
    if issubclass(cls, Reference):
        return option.layout.setting.cls
    if issubclass(cls, Standin):
        own = dict(zip(option.layout.attributes, option.children, strict=False))
        cls = held.item if isinstance(held := own.get("python_type"), Same) else None
    return cls if option.sites and cls and _may_be_pooled(cls) else None


def _may_be_pooled(cls: type) -> bool:
    is_object = is_users(cls) and has_only_attributes(cls) and is_mutable(cls)
    return cls in SEQUENCES or (is_object and current().birth(cls) < 0)


def _trees(abstract: AbstractValue) -> Iterator[Tree]:
    """All that it has, at any depth."""
    if isinstance(abstract, Tree):
        yield abstract
    if isinstance(abstract, Tree | Union):
        for part in abstract.children if isinstance(abstract, Tree) else abstract.options:
            yield from _trees(part)


def pools_in(abstract: AbstractValue) -> Iterator[Pooled]:
    """Those that it has references to, also within the dynamic lists that it holds."""
    for tree in _trees(abstract):
        if issubclass(tree.layout.cls, Reference):
            yield tree.layout.setting
        for child in tree.children:
            if isinstance(child, Same) and isinstance(child.item, Representation):
                yield from pools_in(child.item.item)


def _pool(cls: type, sites: Iterable[Site], pools: Iterable[Pooled], need: CaptureError) -> bool:
    """Decide that these sites and these pools are one pool. Says whether that is news."""
    decisions = current().decisions
    known, sites = decisions.representations, set(sites)
    found = [*pools, *_chosen(sites)]
    if cls not in SEQUENCES:  # The objects of a class have one pool.
        found += [one for one in known.values() if isinstance(one, Pooled) and one.cls is cls]
    is_tried = any(one.form > Form.POOLED for one in found)
    pools = [one for one in dict.fromkeys(found) if isinstance(one, Pooled)]
    passed = [one for one in pools if one.is_passed]
    is_input = any(isinstance(one, InputSite) for one in sites)
    if is_tried or is_input or len(passed) > 1 or not decisions.allows_pools:
        return False
    chosen = (passed or pools or [Pooled(Form.POOLED, need, cls=cls)])[0]
    # The lists that share a representation meet in some variable, so they must go on sharing it.
    merged = [one for one in found if one is not chosen and not one.is_in_pool]
    sites |= {site for site, one in known.items() if one in merged}
    if not (sites := {site for site in sites if known.get(site) is not chosen}):
        return False
    decisions.has_pools = True
    decisions.decide(chosen.given_to(sites))
    for one in dict.fromkeys(known.values()):
        holders: list[Any] = [*one.parts.values()] if isinstance(one, Pooled) else [one]
        for holder in holders:
            if any(
                tree.sites & sites or tree.layout.setting in merged for tree in _trees(holder.item)
            ):
                holder.item, holder.widenings = None, 0
    return True


def pool_within(
    abstract: AbstractValue, need: CaptureError, is_eager: bool = False, is_stored: bool = False
) -> bool:
    """Pool the objects here that hold their like. Says whether anything new has been decided.

    In a dynamic list, `is_stored`, what shares a place with a reference joins its pool. In a pool,
    `is_eager`, all that can be pooled is.
    """
    options = abstract.options if isinstance(abstract, Union) else (abstract,)
    trees = [option for option in options if isinstance(option, Tree)]
    for cls in filter(None, dict.fromkeys(map(_class_of, trees))):
        alike = [tree for tree in trees if _class_of(tree) is cls]
        if cls not in SEQUENCES:
            inner = [one for tree in alike for one in _trees(tree) if _class_of(one) is cls]
            is_linked, alike = len(inner) > len(alike), inner
        else:
            is_linked = False
        pools = [tree.layout.setting for tree in alike if issubclass(tree.layout.cls, Reference)]
        if is_eager or is_linked or (pools and (is_stored or cls not in SEQUENCES)):
            if _pool(cls, [site for tree in alike for site in tree.sites], pools, need):
                return True
    children = (child for tree in trees for child in tree.children)
    return any(pool_within(child, need, is_eager, is_stored) for child in children)


def to_pooled(container: object, need: CaptureError) -> None:
    """Restart with this list or object held by reference, if it can be."""
    cls = container.python_type if isinstance(container, Standin) else type(container)
    if _may_be_pooled(cls) and _pool(cls, sites_of(container), (), need):
        current().decisions.restart_if_changed()


def pool_linked(roots: Iterable[Any], need: CaptureError) -> None:
    """Restart with the objects pooled that hold their like, among all that these lead to."""
    pending: list[tuple[Any, tuple[Any, ...]]] = [(root, ()) for root in roots]
    seen: dict[int, Any] = {}
    while pending:
        item, holders = pending.pop()
        if any(type(holder) is type(item) for holder in holders):
            to_pooled(item, need)
        if id(item) in seen or id(item) in current().partial:
            continue
        seen[id(item)] = item
        if isinstance(item, Choice):
            pending += [(option, holders) for option in item.options]
        elif is_container(item) and not isinstance(item, Standin):
            inner: Any = (*holders, item) if has_only_attributes(type(item)) else holders
            pending += [(part, inner) for part in split(item)[1]]


def _is_made_here(container: object) -> bool:
    sites = sites_of(container)
    return bool(sites) and not any(isinstance(site, InputSite) for site in sites)


def may_be_table(container: object) -> bool:
    sites = sites_of(container)
    is_free = all(is_open(site) for site in sites if isinstance(site, InputSite))
    is_free &= bool(sites) and current().decisions.allows_tables
    return is_free and type(container) in TABLES


def is_open(site: InputSite) -> bool:
    """Whether a dict or a set among the inputs may yet be tried as a table."""
    decisions = current().decisions
    is_new = site not in decisions.representations
    return is_new and current().takes_tables and decisions.allows_tables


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
