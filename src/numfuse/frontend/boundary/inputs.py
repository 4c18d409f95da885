"""Builds the stand-ins that the user's code sees for its arguments, closures and globals.

Arrays and scalars become parameters of the graph. Containers and objects are copied, so that
capture changes nothing real; `outputs` writes the changes back after each run. Each input is
recorded with its source as it is read, and those records are the `guards`.
"""

from __future__ import annotations

import builtins
import functools
import operator
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend import placement
from numfuse.frontend.boundary import columns, passed_lists
from numfuse.frontend.boundary.arrays import ArrayInput, ArrayInputs, is_compilable
from numfuse.frontend.boundary.fetchers import Boxed, Codes, Fetch, Length, PackedList, Scalar
from numfuse.frontend.boundary.guards import Binding, Guards, Read, Specialised
from numfuse.frontend.boundary.memory import Stretch
from numfuse.frontend.boundary.signature import (
    FlatInputs,
    Kind,
    Packed,
    Spelled,
    bits,
    has_known_keys,
    kind_of,
    packed,
    packed_class,
)
from numfuse.frontend.boundary.sources import (
    Attribute,
    Contents,
    Converted,
    Derived,
    Fact,
    Fixed,
    Global,
    Item,
    Member,
    Plane,
    Source,
    names_of,
)
from numfuse.frontend.boundary.tables import Tables, holds_any
from numfuse.frontend.boundary.unread import Partial, Unread, may_be_partial
from numfuse.frontend.containers import schemas
from numfuse.frontend.containers.tails import Tail
from numfuse.frontend.decisions import Topic
from numfuse.frontend.origins import is_covered
from numfuse.frontend.polyfills.lists import GrowingList
from numfuse.frontend.rewrite import functions
from numfuse.frontend.rewrite.source import Definition
from numfuse.frontend.trace import HOOKS, Leaf, Trace, active, current, refuse
from numfuse.frontend.values import structures
from numfuse.frontend.values.convert import PYTHON_NUMBERS, as_dtype
from numfuse.frontend.values.mixed import Number
from numfuse.frontend.values.planes import (
    DATE_TYPES,
    Planar,
    family_of,
    fields_of,
    is_masked_constant,
)
from numfuse.frontend.values.representations import Form, InputSite, Representation
from numfuse.frontend.values.storage import Cell
from numfuse.frontend.values.texts import CODES, Text
from numfuse.frontend.values.tracers import (
    NOTHING,
    UNBOUND,
    Marker,
    Opaque,
    TracedArray,
    TracedScalar,
    fresh,
)
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, OPAQUE, ArrayType
from numfuse.ops import build

_MOST_SCALARS = 5000  # Each is a parameter, and LLVM takes seconds over this many.
FEWEST_PACKED = 1024
_MOST_RESTARTS = 8  # Each to read one more container whole. After that, all of them are.
_LONGEST_NAME = 200
_MOST_TEXTS = 64  # That are run-time values.
_LONGEST_SETTING = 64
_SUBSCRIPT = re.compile(r"\[\d+\]")
_UNFINISHED = Marker("unfinished")
_DTYPE = operator.attrgetter("dtype")
_MODULE_FACTS = ("__name__", "__builtins__", "__package__", "__spec__", "__file__", "__loader__")
# A mutable container: its position, its first contents, and their positions.
Mutable = tuple[int, tuple[structures.Layout, list[Any]], Sequence[int | None]]


class Namespace(dict[str, Any]):
    """The globals of a module or the attributes of a class, fetched as they are first read."""

    def __init__(self, inputs: Inputs, owner: Any) -> None:
        self.inputs, self.owner = inputs, owner
        self.real = names_of(owner)
        super().__init__({name: self.real[name] for name in _MODULE_FACTS if name in self.real})
        self[HOOKS] = inputs.hooks
        self.fetched = dict(self)

    def __missing__(self, name: str) -> Any:
        if name not in self.fetched:
            found = self.inputs.root((id(self.owner), name), Global(self.real, name), name)
            self.fetched[name] = self[name] = found
            if found is not UNBOUND:
                return found
            del self[name]
            if self.owner is self.real and name in vars(builtins):
                self.inputs.watch(builtins, name)
        raise KeyError(name)


class _Context(NamedTuple):
    """Where in the inputs a stand-in is being built."""

    leaf: int  # A hash of the way here, which is alike in every attempt and every call.
    name: str
    path: str  # From that name down to here.
    static: bool = False
    strict: bool = True  # Whether an array that cannot be compiled is refused, or left opaque.
    has_options: bool = False  # Whether ints are taken for options, such as a spline's axis.

    def inside(self, step: str) -> _Context:
        path = self.path + step if len(self.path) < _LONGEST_NAME else self.path
        return self._replace(leaf=hash((self.leaf, step)), path=path)

    def numbered(self, index: int) -> _Context:
        """For a part that the user has no way to write."""
        return self._replace(leaf=hash((self.leaf, index)))


@dataclass
class _Reader:
    """Reads from one container, for its `Partial`."""

    inputs: Inputs
    position: int
    context: _Context

    def part(self, source: Source, step: str) -> tuple[Any, int]:
        return self.inputs._take(source, self.context.inside(step))

    def fact(self, source: Fact) -> None:
        self.inputs.note_once(source, f"{source.function.__name__}({self.context.path})")

    def whole(self) -> None:
        if _as_numbers(self.inputs.flat.items[self.position]):  # Its stand-in is to be no list.
            self.on_use()
        self.inputs._read_whole(self.position, self.context)

    def on_use(self) -> None:
        if active() is self.inputs.trace:
            decisions = self.inputs.trace.decisions
            is_first = len(decisions[Topic.READ_WHOLE]) < _MOST_RESTARTS
            decisions.require(Topic.READ_WHOLE, self.context.leaf if is_first else None)


def _is_long(items: Sequence[Any]) -> bool:
    return len(items) >= FEWEST_PACKED


def _as_numbers(item: Any) -> Packed | None:
    return packed(item) if type(item) is list and _is_long(item) else None


@dataclass
class Inputs:
    trace: Trace
    flat: FlatInputs
    stretches: Sequence[Stretch]
    hooks: ModuleType
    # Gives a function that has no source the globals and cells that it needs instead.
    unsourced: Callable[
        [Namespace, dict[str, CellType]], tuple[dict[str, Any], dict[str, CellType]]
    ]
    on_user_class: Callable[[type], None]
    tables: Tables
    fetchers: list[Fetch] = field(default_factory=list)
    is_export: bool = False  # If so, all that the function is given becomes a parameter.
    texts: set[int] = field(default_factory=set)  # The positions of the run-time strings.
    specialised: dict[int, Leaf] = field(default_factory=dict)
    arrays: dict[Cell, ArrayInput] = field(default_factory=dict)
    stand_ins: dict[int, Any] = field(default_factory=dict)  # By position.
    names: dict[int, str] = field(default_factory=dict)  # As the user would write them.
    positions: dict[int, int] = field(default_factory=dict)  # By a stand-in's id.
    mutable: list[Mutable] = field(default_factory=list)
    partial: dict[int, Partial] = field(default_factory=dict)  # Those of them not read whole.
    tails: dict[int, Tail] = field(default_factory=dict)
    earlier: dict[int, Value | None] = field(default_factory=dict)  # See `earlier_numbers`.
    packed: dict[int, list[Any]] = field(default_factory=dict)  # The first state of each.
    passed: dict[int, passed_lists.PassedList] = field(default_factory=dict)
    namespaces: dict[int, Namespace] = field(default_factory=dict)
    definitions: dict[int, Definition] = field(default_factory=dict)
    root_positions: dict[Hashable, int] = field(default_factory=dict)
    opened: dict[tuple[int, str], Any] = field(default_factory=dict)  # See `attribute`.
    _boxes: dict[int, Value] = field(default_factory=dict)
    _reads: list[Read] = field(default_factory=list)
    _bindings: dict[Hashable, Binding] = field(default_factory=dict)
    _planar: set[int] = field(default_factory=set)  # The arrays that are known by their planes.
    _noted: set[Hashable] = field(default_factory=set)
    _arguments: list[_Context] = field(default_factory=list)
    _packed_sites: dict[int, InputSite] = field(default_factory=dict)
    _frozen_sites: dict[int, InputSite] = field(default_factory=dict)  # By the set's id.
    _signature: int = 0
    _mutable_at: dict[int, int] = field(default_factory=dict)  # Indexes in `mutable`, by position.

    def __post_init__(self) -> None:
        self._array_inputs = ArrayInputs(
            self.trace, self.flat, self.stretches, self.fetchers, self.arrays
        )
        self.symbols = self._array_inputs.symbols

    def arguments(self, labels: Sequence[tuple[str, bool]]) -> list[Any]:
        """Stand-ins for the function and its arguments. Each has a name, and may be static."""
        self._signature = hash(tuple(self.flat.guard_keys))
        for at, (name, static) in enumerate(labels):
            self._arguments.append(_Context(at, name, name if at else "self", static))
            self.names[at] = self._arguments[at].path
        return [self._stand_in(at, context) for at, context in enumerate(self._arguments)]

    def root(self, key: Hashable, source: Source, name: str) -> Any:
        """The stand-in for something outside the arguments, which each call gets afresh."""
        if key not in self.root_positions:
            self.root_positions[key] = len(self.flat.items)
            self._take(source, _Context(hash(key), name, name, True, False))
        return self.stand_ins[self.root_positions[key]]

    def attribute(self, position: int, name: str) -> Any:
        """The stand-in for an entry in the `__dict__` of an opaque input, or UNBOUND."""
        if (position, name) not in self.opened:
            path = f"{self.names[position]}.{name}"
            context = _Context(hash(path), path, path, strict=False)
            self.opened[position, name] = self._take(Attribute(position, name), context)[0]
        return self.opened[position, name]

    def watch(self, owner: Any, name: str, spelling: str = "") -> None:
        """Capture has taken a name in a class, module or dict for a constant, or for absent."""
        names = names_of(owner)
        if (id(names), name) not in self._bindings:
            spelling = spelling or f"{owner.__name__}.{name}"
            self._bindings[id(names), name] = Binding(
                names, name, names.get(name, UNBOUND), spelling
            )

    def note_fact(
        self, cls: type, function: Callable[[Any], Hashable], name: str, about: Hashable = None
    ) -> None:
        """Guard what a function says of a class. `name` and `about` tell it from other facts."""
        if (key := (id(cls), name, about)) not in self._noted:
            self._noted.add(key)
            self.root(id(cls), Fixed(cls), cls.__name__)
            self._read(Fact(self.root_positions[id(cls)], function), f"{cls.__name__}.{name}")

    def read_member(self, function: object, name: str) -> object:
        """Before a look at a field, such as `__name__`, of a stand-in. Gives the real thing."""
        if (position := self.positions.get(id(function))) is None:
            return function
        self.note_once(Member(position, name), f"{self.names[position]}.{name}")
        return self.flat.items[position]

    def guards(self) -> Guards:
        items = self.flat.items
        fixed = [Specialised(at, bits(items[at]), leaf) for at, leaf in self.specialised.items()]
        for at, key in enumerate(self.flat.guard_keys):
            if (key is str or key is bytes) and at not in self.texts:
                fixed.append(Specialised(at, items[at], at))
            elif key is frozenset and at not in self.tables.by_position:
                fixed.append(Specialised(at, bits(items[at]), at))
        traced = {at for one in self.arrays.values() for at in one.positions}
        extents = self.symbols.guard(traced | self._planar)
        return Guards(tuple(self._reads), tuple(self._bindings.values()), fixed, extents)

    def state(self, position: int) -> tuple[Hashable, list[Any]]:
        """As `structures.split` of a stand-in. Of a partial one, only what has been stored."""
        if partial := self.partial.get(position):
            changes = partial.changes()
            return tuple(changes), list(changes.values())
        return structures.split(self.stand_ins[position])

    def namespace(self, owner: Any) -> Namespace:
        if id(owner) not in self.namespaces:
            self.namespaces[id(owner)] = Namespace(self, owner)
        return self.namespaces[id(owner)]

    def parameter(self, type: ArrayType, fetch: Fetch) -> Value:
        return self._array_inputs.parameter(type, fetch)

    def boxed(self, position: int) -> Value:
        """The real object at `position`, as a value."""
        if position not in self._boxes:
            self._boxes[position] = self.parameter(OPAQUE, Boxed(position))
        return self._boxes[position]

    def unboxed(self, value: Value, default: Any) -> Any:
        """The object that `value` holds in the call being compiled, if it is an input."""
        found = (at for at, boxed in self._boxes.items() if boxed is value)
        return next((self.flat.items[at] for at in found), default)

    def _read(self, source: Source, name: str) -> int:
        position = len(self.flat.items)
        self._reads.append(Read(source, self.flat.read(source)))
        self.names[position] = name
        return position

    def before_search(self, container: Any) -> None:
        """Before a run-time key is used on what may be a dict or a set among the inputs."""
        if site := self._frozen_sites.get(id(container)):
            self.tables.consider(container, site, is_searched=True)
        elif (position := self.positions.get(id(container))) is not None:
            for own in self.trace.origins.get(id(container), ()):
                if isinstance(own, InputSite):
                    self.tables.consider(self.flat.items[position], own, is_searched=True)

    def note_once(self, source: Source, name: str) -> None:
        """Guard something that needs no stand-in."""
        if source not in self._noted:
            self._noted.add(source)
            self._read(source, name)

    def _take(self, source: Source, context: _Context) -> tuple[Any, int]:
        position = self._read(source, context.path)
        return self._stand_in(position, context), position

    def _stand_in(self, position: int, context: _Context) -> Any:
        key = self.flat.guard_keys[position]
        if position in self.stand_ins:
            return self.stand_ins[position]
        if type(key) is not int:
            self.stand_ins[position] = _UNFINISHED
            return self._note(position, self._make(position, context))
        # It is the same object as at that earlier position. A closure may hold an argument.
        same = self.stand_ins[key] if key in self.stand_ins else self._argument(key)
        if same is _UNFINISHED:
            raise refuse(f"`{context.name}` contains itself", "pass it without the cycle")
        self.stand_ins[position] = same
        return same

    def _argument(self, position: int) -> Any:
        return self._stand_in(position, self._arguments[position])

    def _note(self, position: int, stand_in: Any) -> Any:
        self.stand_ins[position] = stand_in
        if stand_in is not self.flat.items[position]:
            self.positions.setdefault(id(stand_in), position)
        if isinstance(stand_in, TracedArray | Opaque | Text):
            stand_in.birth = -1  # Inputs are older than any region, whenever they are first read.
        if isinstance(stand_in, Planar):
            self.trace.born(stand_in, is_input=True)
        if isinstance(stand_in, Opaque):
            stand_in.is_certain = True
        return stand_in

    def _make(self, position: int, context: _Context) -> Any:
        item = self.flat.items[position]
        if self.flat.guard_keys[position] is bool:
            return self._scalar(position, context)
        match kind := kind_of(item, position not in self.flat.examples):
            case Kind.SCALAR:
                return self._scalar(position, context)
            case Kind.ARRAY:
                return self._array(position, context)
            case Kind.CONTAINER:
                return self._container(position, context)
            case Kind.FUNCTION:
                return self._function(position, context._replace(static=True, strict=False))
            case Kind.OPAQUE:
                is_element = issubclass(type(item), np.generic)
                if is_element and (model := self._by_planes(position, context)) is not None:
                    return model
                return Opaque(self.boxed(position), item)
            case Kind.STATIC if self.flat.guard_keys[position] is frozenset:
                return self._frozen_set(position, context)
            case Kind.STATIC:
                return self._text(position, context) if type(item) in (str, bytes) else item
        contents = self._read(Contents(position), context.path)
        count = len(self.flat.items[contents])
        made = [self._take(Item(contents, at), context.numbered(at))[0] for at in range(count)]
        if kind is Kind.METHOD:
            return self.trace.call(getattr, made[0], item.__name__)
        if type(item) is functools.partial:
            return functools.partial(made[0], *made[1], **structures.read_whole(made[2]))
        if isinstance(item, np.vectorize):
            made = list(map(structures.read_whole, made))
        if kind is not Kind.WRAPPER:
            return type(item)(*made)
        if self.positions.get(id(made[0]), 0) > contents:  # The caller knows it as its wrapper.
            self.positions[id(made[0])] = position
        return made[0]

    def _scalar(self, position: int, context: _Context) -> Any:
        item, leaf = self.flat.items[position], context.leaf
        pinned, varying = (
            self.trace.decisions[Topic.SPECIALISED],
            self.trace.decisions[Topic.VARYING],
        )
        widened = self.flat.widening.numbers if self.flat.widening else {}
        label, is_widened = None, widened and (key := (context.path, bits(item))) in widened
        if is_widened:
            label, varying[leaf] = widened[key], None
        is_needed = leaf in pinned or (label and self.symbols.is_fixed(label))
        is_static = context.static or (context.has_options and type(item) is int)
        if is_needed or (is_static and leaf not in varying):
            self.specialised[position] = leaf
            return item
        if is_widened:
            self.symbols.numbers[position] = label
        if label:
            with self.trace.at_root():
                size = self.symbols.of(label, item, Scalar(position, INDEX))
                return TracedScalar(build.dim_value(size), True)
        if len(self.trace.scalar_inputs) == _MOST_SCALARS:
            raise refuse(
                f"`{context.name}` holds more than {_MOST_SCALARS:,} separate numbers",
                "convert it with `np.asarray` before the call",
            )
        dtype = as_dtype(np.asarray(item).dtype)
        value = self.parameter(ArrayType((), dtype), Scalar(position, dtype))
        self.trace.scalar_inputs[value], self.trace.example_values[value] = leaf, item
        if is_widened:
            self.symbols.chosen.append(value)
        return TracedScalar(value, type(item) in PYTHON_NUMBERS)

    def _text(self, position: int, context: _Context) -> Any:
        """See `values.texts`. What is decided of one string in a list holds for them all."""
        trace, item = self.trace, self.flat.items[position]
        widening, name = self.flat.widening, _SUBSCRIPT.sub("[]", context.path)
        has_changed = bool(widening and (context.path, item) in widening.numbers)
        is_free = trace.decisions.allows_texts and len(self.texts) < _MOST_TEXTS
        if not is_free or context.leaf in trace.decisions[Topic.SPECIALISED]:
            return item
        if context.static and not has_changed:
            return item
        is_wanted = name in trace.decisions[Topic.RUN_TIME_TEXT]
        if not is_wanted and (not has_changed or context.leaf in trace.decisions[Topic.USED_TEXT]):
            is_data = has_changed or len(item) > _LONGEST_SETTING
            trace.constant_texts.setdefault(id(item), []).append((name, is_data))
            return item
        self.texts.add(position)
        if has_changed:
            self.symbols.numbers[position] = None
        size = self.parameter(ArrayType((), INDEX), Length(position))
        size.low, size.high = 0, 2**48
        trace.scalar_inputs[size], trace.example_values[size] = context.leaf, len(item)
        trace.decisions[Topic.VARYING][context.leaf] = None
        codes = self.parameter(ArrayType((size.dim,), CODES[type(item)]), Codes(position))
        text = Text(type(item), codes)
        text.leaf, text.is_only_carried = context.leaf, not is_wanted
        return text

    def guard_text_lengths(self) -> None:
        """Python's own methods may be faster on a long text, so that is weighed afresh."""
        decisions = self.trace.decisions
        for at in sorted(self.texts) if decisions.may_break and not decisions.walks_text else ():
            self._read(Fact(at, _is_long), f"the length of {self.names[at]}")

    def _container(self, position: int, context: _Context) -> Any:
        item, site = self.flat.items[position], InputSite(context.leaf, self._signature)
        decided = self.trace.decisions[Topic.READ_WHOLE]
        is_whole = self.is_export or None in decided or context.leaf in decided
        if (other := self._in_other_form(position, site, context, is_whole)) is not None:
            return other
        cls = type(item)
        self.on_user_class(cls)
        if cls.__dictoffset__ or structures.slots(cls):
            context = context._replace(strict=False, has_options=is_covered(cls))
        if may_be_partial(cls) and not is_whole:
            reader = _Reader(self, position, context)
            partial = Partial(item, position, Unread(reader.on_use), reader)
            self.partial[position] = self.trace.partial[id(partial.stand_in)] = partial
            return self._note_mutable(position, partial.stand_in, site)
        contents, shape = self._contents(position, context)
        steps = structures.steps(shape)
        if not structures.is_fillable(cls):
            parts = [(Item(contents, at), context.inside(step)) for at, step in enumerate(steps)]
            return structures.join(shape, [self._take(*part)[0] for part in parts])
        copy = self._note_mutable(position, structures.blank(shape), site)
        found = [self._take(Item(contents, at), context.inside(s)) for at, s in enumerate(steps)]
        structures.fill(copy, shape, self._note_contents(position, shape, found))
        if isinstance(copy, set) and not structures.is_alike(copy, item):
            self.trace.set_orders[id(copy)] = copy, shape.items
        return copy

    def _in_other_form(
        self, position: int, site: InputSite, context: _Context, is_whole: bool
    ) -> Any:
        """The stand-in for a container that is not followed as a plain one, or else None."""
        item, chosen = self.flat.items[position], self.trace.decisions.representations.get(site)
        if chosen and chosen.form is Form.DYNAMIC and type(item) is list:
            return self._tail(position, site)
        if chosen and type(item) is list:
            if (passed := self._passed_list(position, site, chosen.need)) is not None:
                return passed
        if (table := self._table(position, site, context)) is not None:
            return table
        if is_whole and (numbers := _as_numbers(item)):
            self._read(Fact(position, _is_long if chosen else packed), context.path)
            if chosen:  # It could be neither an array nor a tail, and is too long to take apart.
                return Opaque(self.boxed(position), item)
            return self._packed(position, site, numbers)
        if isinstance(item, dict | set) and not has_known_keys(item):
            self._read(Fact(position, has_known_keys), context.path)
            return Opaque(self.boxed(position), item)
        return None

    def _frozen_set(self, position: int, context: _Context) -> Any:
        """A constant, unless it is searched for run-time keys."""
        item, site = self.flat.items[position], InputSite(context.leaf, self._signature)
        if (table := self._table(position, site, context)) is None:
            self._frozen_sites[id(item)] = site
        return item if table is None else table

    def _table(self, position: int, site: InputSite, context: _Context) -> Any:
        chosen = self.trace.decisions.representations.get(site)
        if not chosen or chosen.form is not Form.TABLE:
            return None
        read = functools.partial(self._converted, position, context)
        return self.tables.make(position, self.flat.items[position], site, read)

    def _converted(
        self, position: int, context: _Context, schema: schemas.Many
    ) -> tuple[list[Value], Any]:
        """The arrays that a dict or a set converts to, whatever their lengths, and its factory."""
        source, arrays, factory = Converted(position, schema), [], None
        contents = self._read(Contents(self._read(source, context.path)), context.path)
        source.shapes = [array.shape for array in self.flat.items[contents]]
        for at, array in enumerate(self.flat.items[contents]):
            self.flat.dynamic[id(array)] = {0: f"{context.path} {position}.{at}"}
            arrays.append(self._take(Item(contents, at), context.numbered(at))[0].value)
        if hasattr(self.flat.items[position], "default_factory"):
            member = Member(position, "default_factory")
            factory = self._take(member, context.inside(".default_factory"))[0]
        return arrays, factory

    def _contents(self, position: int, context: _Context) -> tuple[int, structures.Layout]:
        """Guard a container's layout. Returns the position of its contents, and that layout."""
        site = InputSite(context.leaf, self._signature)
        self.tables.consider(self.flat.items[position], site, is_searched=False)
        contents = self._read(Contents(position), context.path)
        key: Any = self.flat.guard_keys[contents]
        if type(self.flat.items[position]) is tuple:
            return contents, structures.Layout(tuple, len(self.flat.items[position]), ())
        shape: Any = key.key if isinstance(key, Spelled) else key
        return contents, shape

    def _note_mutable(self, position: int, stand_in: Any, site: InputSite) -> Any:
        self.trace.origins[id(stand_in)] = frozenset([site])
        self._mutable_at[position] = len(self.mutable)
        self.mutable.append((position, (structures.Layout(type(stand_in), 0, ()), []), []))
        return self._note(position, stand_in)

    def _note_contents(
        self, position: int, shape: structures.Layout, found: Sequence[tuple[Any, int | None]]
    ) -> list[Any]:
        made, places = [item for item, _ in found], [place for _, place in found]
        self.mutable[self._mutable_at[position]] = (position, (shape, made), places)
        return made

    def _read_whole(self, position: int, context: _Context) -> None:
        """Finish a partial stand-in. What the function has stored in it stays, and is not read."""
        partial = self.partial.pop(position)
        stand_in, stored = partial.stand_in, partial.changes()
        del self.trace.partial[id(stand_in)]
        contents, shape = self._contents(position, context)
        cls = shape.cls
        found: list[tuple[Any, int | None]] = []
        keys = (
            range(shape.items) if cls is list else shape.items if cls is dict else shape.attributes
        )
        for at, (key, step) in enumerate(zip(keys, structures.steps(shape), strict=True)):
            if key in partial.known:
                found.append(partial.known[key])
            elif key in stored:
                found.append((NOTHING, None))
            else:
                found.append(self._take(Item(contents, at), context.inside(step)))
        now = dict(zip(keys, self._note_contents(position, shape, found), strict=True)) | stored
        if cls is not list:
            shape = replace(shape, **{"items" if cls is dict else "attributes": tuple(now)})  # type: ignore[arg-type]
        structures.fill(stand_in, shape, list(now.values()))

    def _tail(self, position: int, site: InputSite) -> Tail:
        if self.is_export:
            raise CaptureError(
                "this function changes or needs a Python container, so it cannot be exported",
                hint="pass arrays, and return the new values",
            )
        trace = self.trace
        before = self.parameter(ArrayType((), INDEX), Length(position))
        before.low, before.high = 0, 2**62
        with trace.at_root():
            added = trace.born(placement.placed_at(trace.born([]), ("added", site)), is_input=True)
        self.tails[position] = Tail(
            trace.decisions.representations[site], position, TracedScalar(before, True), added
        )
        return self.tails[position]

    def _passed_list(self, position: int, site: InputSite, need: CaptureError) -> Any:
        """For a list that could be neither plain nor a tail. None if it cannot be dynamic."""
        decisions, name = self.trace.decisions, self.names[position]
        tried = decisions.representations.get(passed_lists.site_of(site))
        if self.is_export or not decisions.allows_pools or (tried and tried.form > Form.DYNAMIC):
            return None
        if not columns.converted(self.flat.items[position]).is_done:
            return None
        if decisions.may_break:
            self._read(Fact(position, columns.magnitude), f"the size of {name}")
        source = self._read(Derived(position, columns.converted), name)
        self._read(Fact(source, columns.schema_of), f"the items of {name}")
        decisions.has_pools = True
        self.passed[position] = passed_lists.PassedList(
            position, source, site, need, self.parameter
        )
        return self.passed[position].load(self.flat.items[source].schema)

    def require_rows_apart(self, changed: Sequence[Any]) -> None:
        """A list that is met twice has two rows, which only a change or `is` could tell."""
        nested = [one for one in self.passed.values() if one.pools]
        pools = [pool.representation for one in nested for pool in one.pools]
        if pools and (list in map(type, changed) or any(pool.is_compared for pool in pools)):
            lists = [at for at in self.flat.first.values() if type(self.flat.items[at]) is list]
            first, *others = *(one.source for one in nested), *lists
            at = self._read(Derived(first, columns.are_apart, tuple(others)), "the inner lists")
            if self.flat.items[at]:
                need = refuse("one list is met twice among the inputs", "pass copies of it")
                raise pools[0].give_up(need)

    def require_unwritten_tables(self, written: Sequence[int]) -> None:
        """The arrays in a table are copied before the call writes to those at these positions."""
        for position, table in self.tables.by_position.items() if written else ():
            if table.given and np.ndarray in table.given.read_classes:
                source = Derived(position, holds_any, tuple(written))
                if self.flat.items[self._read(source, f"the arrays in {self.names[position]}")]:
                    table.leave_to_python()

    def earlier_numbers(self, position: int) -> Value | None:
        """What a tail's list held before the call, if that is Python numbers of one type."""
        if position not in self.earlier:
            cls = self.flat.items[self._read(Fact(position, packed_class), self.names[position])]
            shape, dtype = (self.tails[position].before.value.dim,), np.dtype(cls)
            fetch = PackedList(position, dtype)
            self.earlier[position] = cls and self.parameter(ArrayType(shape, dtype), fetch)
        return self.earlier[position]

    def _packed(self, position: int, site: InputSite, key: Packed) -> Any:
        trace, dtype = self.trace, np.dtype(key.cls)
        self._packed_sites[position] = site
        need = refuse("this long list cannot be passed as an array", "pass an array")
        abstract = Number(dtype, True)
        new = Representation(Form.DYNAMIC, need, abstract)
        representation = trace.decisions.representations.setdefault(("packed", *site), new)
        if representation.form is not Form.DYNAMIC or representation.item != abstract:
            raise self.unpack(position)
        type = ArrayType((key.length,), dtype)
        numbers = self.parameter(type, PackedList(position, dtype))
        with trace.at_root():
            made = trace.born(GrowingList(representation, list), is_input=True)
            made.length, made.columns = key.length, (fresh(numbers),)
        self.packed[position] = structures.split(made)[1]
        return made

    def unpack(self, position: int) -> CaptureError:
        """Plan to take a long list as a tail, which leaves it to Python if it is read."""
        need = refuse("this long list is changed", "pass an array")
        self.trace.decisions.decide(
            Representation(Form.DYNAMIC, need).given_to([self._packed_sites[position]])
        )
        self.trace.decisions.restart_if_changed()
        return need

    def _function(self, position: int, context: _Context) -> FunctionType:
        real: FunctionType = self.flat.items[position]
        rewritten, names = functions.rewritten(real), real.__code__.co_freevars
        # A recursive closure meets itself among its cells, so it must exist before they do.
        early = functools.partial(_forward, self.stand_ins, position)
        self.stand_ins[position] = early
        contents = self._read(Contents(position), context.path)
        parts = [context.numbered(at) for at in range(len(names) + 3)]
        cells = {
            name: self._take(Item(contents, at), parts[at]._replace(name=name, path=name))[0]
            for at, name in enumerate(names)
        }
        defaults, keyword_defaults, attributes = (
            structures.read_whole(self._take(Item(contents, at), parts[at])[0])
            for at in range(len(names), len(parts))
        )
        namespace: dict[str, Any] = self.namespace(real.__globals__)
        if rewritten:
            self.definitions.update(rewritten.nested)
        else:
            if not (self.is_export or functions.is_generated(real)):  # It may look anywhere.
                self.trace.decisions.require(Topic.READ_WHOLE)
            namespace, cells = self.unsourced(self.namespace(real.__globals__), cells)
        code = rewritten.code if rewritten else real.__code__
        made = functions.make_function(code, namespace, cells, defaults, keyword_defaults)
        made.__dict__, made.__name__, made.__doc__ = attributes, real.__name__, real.__doc__
        made.__qualname__, made.__module__ = real.__qualname__, real.__module__
        return made

    def _array(self, position: int, context: _Context) -> Any:
        if not is_compilable(array := self.flat.items[position]):
            if (model := self._by_planes(position, context)) is not None:
                return model
            if not context.strict:
                return Opaque(self.boxed(position), array)
            raise refuse(
                f"`{context.name}` holds a {type(array).__name__} of dtype {array.dtype}, which "
                "cannot be compiled",
                "pass a plain `numpy.ndarray` of bools, integers, floats or complex numbers",
            )
        return self._array_inputs.stand_in(position, context.name)

    def _by_planes(self, position: int, context: _Context) -> Any:
        """The model of an array or a scalar whose dtype the graph lacks, if it has one."""
        item = self.flat.items[position]
        if is_masked_constant(item):
            return item
        if not issubclass(type(item), np.ndarray | np.generic):
            return None
        if type(item) is not np.ndarray:  # Its key is only its class.
            self.note_once(Fact(position, _DTYPE), f"{context.path}.dtype")
        if not (family := family_of(type(item), item.dtype)):
            return None
        if isinstance(item, np.void):  # One that owns its memory has no views.
            self.note_once(Fact(position, _is_view), f"{context.path}.base")
            if not _is_view(item):
                return None
        context = context._replace(static=context.static or self.is_export)
        planes = [
            self._take(Plane(position, *field), context.numbered(at))[0]
            for at, field in enumerate(fields_of(item.dtype))
        ]
        if type(item) in DATE_TYPES and type(planes[0]) is int:
            return item  # It is compiled in.

        def attribute(name: str) -> Any:
            return self._take(Attribute(position, name), context.inside(f".{name}"))[0]

        self._planar.add(position)
        return family.opened(item, planes, attribute)


def _is_view(record: Any) -> bool:
    return bool(np.may_share_memory(np.asarray(record), np.asarray(record)))


def resolved(item: Any) -> Any:
    """The stand-in for a recursive closure, if `item` took its place while it was being made."""
    if type(item) is functools.partial and item.func is _forward:
        stand_ins, position = item.args
        return stand_ins[position]
    return item


def _forward(stand_ins: Mapping[int, Any], position: int, /, *args: Any, **kwargs: Any) -> Any:
    return current().call(stand_ins[position], *args, **kwargs)
