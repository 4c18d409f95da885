"""Builds the stand-ins that the user's code sees for its arguments, closures and globals.

Arrays and scalars become parameters of the graph. Containers and objects are copied, so that
capture changes nothing real; `outputs` writes the changes back after each run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend import placement
from numfuse.frontend.boundary import memory
from numfuse.frontend.boundary.fetchers import (
    Boxed,
    Copied,
    Fetch,
    Length,
    PackedList,
    Scalar,
    Size,
    Stored,
)
from numfuse.frontend.boundary.memory import Group
from numfuse.frontend.boundary.signature import ArraySpec, Closed, FlatInputs, Kind, Packed, dissect
from numfuse.frontend.containers.tails import Tail
from numfuse.frontend.decisions import Topic
from numfuse.frontend.polyfills.lists import GrowingList
from numfuse.frontend.rewrite import functions
from numfuse.frontend.rewrite.source import Definition
from numfuse.frontend.trace import HOOKS, Leaf, Trace, current, refuse
from numfuse.frontend.values import layout, structures
from numfuse.frontend.values.convert import PYTHON_NUMBERS, as_dtype
from numfuse.frontend.values.mixed import Number
from numfuse.frontend.values.representations import Form, InputSite, Representation
from numfuse.frontend.values.storage import Cell, Windowed
from numfuse.frontend.values.tracers import UNBOUND, Opaque, TracedArray, TracedScalar, fresh
from numfuse.ir import dims
from numfuse.ir.devices import DeviceArray
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import DTYPES, INDEX, OPAQUE, ArrayType
from numfuse.ops.views import Window

_MOST_SCALARS = 5000  # Each is a parameter, and LLVM takes seconds over this many.
_MODULE_FACTS = ("__name__", "__builtins__", "__package__", "__spec__", "__file__", "__loader__")
# A mutable container: its position, its first contents, and their positions.
Mutable = tuple[int, tuple[structures.Layout, list[Any]], list[int]]


class Namespace(dict[str, Any]):
    """The globals of a module or the attributes of a class, fetched as they are first read."""

    def __init__(self, inputs: Inputs, owner: Any) -> None:
        self.inputs, self.owner = inputs, owner
        self.real: Mapping[str, Any] = owner if isinstance(owner, dict) else vars(owner)
        super().__init__({name: self.real[name] for name in _MODULE_FACTS if name in self.real})
        self[HOOKS] = inputs.hooks
        self.fetched = dict(self)

    def __missing__(self, name: str) -> Any:
        if name not in self.fetched:
            getter = functools.partial(self.real.get, name, UNBOUND)
            found = self.inputs.root((id(self.owner), name), getter, name)
            self.fetched[name] = self[name] = found
            if found is not UNBOUND:
                return found
            del self[name]
        raise KeyError(name)


@dataclass
class ArrayInput:
    """A parameter that holds an array's memory. `stored` gives that memory in its own order."""

    cell: Cell
    parameter: Value
    positions: tuple[int, ...]
    stored: Fetch
    is_direct: bool  # Whether compiled code can use the memory as it is, or needs a copy.
    order: tuple[int, ...] | None = None  # The array's axes, as they lie in that memory.


@dataclass
class _Context:
    """Where in the inputs a stand-in is being built."""

    cursor: list[int]  # Holds the next position, and is shared by the whole descent.
    leaf: Callable[[int], Leaf]
    name: str
    path: str  # From that name down to here.
    static: bool = False
    strict: bool = True  # Whether an array that cannot be compiled is refused, or left opaque.

    def inside(self, **changes: Any) -> _Context:
        return _Context(**{**vars(self), **changes})


@dataclass
class Inputs:
    trace: Trace
    flat: FlatInputs
    groups: Sequence[Group]
    hooks: ModuleType
    # Gives a function that has no source the globals and cells that it needs instead.
    unsourced: Callable[
        [Namespace, dict[str, CellType]], tuple[dict[str, Any], dict[str, CellType]]
    ]
    on_user_class: Callable[[type], None]
    fetchers: list[Fetch] = field(default_factory=list)
    roots: list[Callable[[], Any]] = field(default_factory=list)
    specialised: dict[int, Leaf] = field(default_factory=dict)
    arrays: dict[Cell, ArrayInput] = field(default_factory=dict)
    stand_ins: dict[int, Any] = field(default_factory=dict)  # By position.
    names: dict[int, str] = field(default_factory=dict)  # As the user would write them.
    positions: dict[int, int] = field(default_factory=dict)  # By a stand-in's id.
    mutable: list[Mutable] = field(default_factory=list)
    tails: dict[int, Tail] = field(default_factory=dict)
    packed: dict[int, list[Any]] = field(default_factory=dict)  # The first state of each.
    namespaces: dict[int, Namespace] = field(default_factory=dict)
    definitions: dict[int, Definition] = field(default_factory=dict)
    root_positions: dict[Hashable, int] = field(default_factory=dict)
    _sizes: dict[str, Dim] = field(default_factory=dict)
    _spans: dict[Group, Cell] = field(default_factory=dict)
    _boxes: dict[int, Value] = field(default_factory=dict)

    def arguments(self, labels: Sequence[tuple[str, bool]]) -> list[Any]:
        """Stand-ins for all that has been flattened so far. Each has a name, and may be static."""
        cursor = [0]
        return [
            self._next(_Context(cursor, int, name, name if at else "self", static))
            for at, (name, static) in enumerate(labels)
        ]

    def root(self, key: Hashable, getter: Callable[[], Any], name: str) -> Any:
        """The stand-in for something outside the arguments, which each call gets afresh."""
        if key not in self.root_positions:
            start = self.root_positions[key] = len(self.flat.items)
            self.roots.append(getter)
            self.flat.visit(getter())
            self._next(_Context([start], lambda at: (key, at - start), name, name, True, False))
        return self.stand_ins[self.root_positions[key]]

    def namespace(self, owner: Any) -> Namespace:
        if id(owner) not in self.namespaces:
            self.namespaces[id(owner)] = Namespace(self, owner)
        return self.namespaces[id(owner)]

    def parameter(self, type: ArrayType, fetch: Fetch) -> Value:
        self.fetchers.append(fetch)
        return self.trace.root.parameter(type)

    def boxed(self, position: int) -> Value:
        """The real object at `position`, as a value."""
        if position not in self._boxes:
            self._boxes[position] = self.parameter(OPAQUE, Boxed(position))
        return self._boxes[position]

    def unboxed(self, value: Value, default: Any) -> Any:
        """The object that `value` holds in the call being compiled, if it is an input."""
        found = (at for at, boxed in self._boxes.items() if boxed is value)
        return next((self.flat.items[at] for at in found), default)

    def _next(self, context: _Context) -> Any:
        position = context.cursor[0]
        context.cursor[0] += 1
        self.names[position] = context.path
        key = self.flat.guard_keys[position]
        if type(key) is int:  # The same object as at that earlier position.
            if key not in self.stand_ins:
                raise refuse(f"`{context.name}` contains itself", "pass it without the cycle")
            self.stand_ins[position] = self.stand_ins[key]
        else:
            self._note(position, self._make(position, context))
        return self.stand_ins[position]

    def _note(self, position: int, stand_in: Any) -> Any:
        self.stand_ins[position] = stand_in
        if stand_in is not self.flat.items[position]:
            self.positions.setdefault(id(stand_in), position)
        if isinstance(stand_in, TracedArray | Opaque):
            stand_in.birth = -1  # Inputs are older than any region, whenever they are first read.
        if isinstance(stand_in, Opaque):
            stand_in.is_certain = True
        return stand_in

    def _make(self, position: int, context: _Context) -> Any:
        item = self.flat.items[position]
        if isinstance(key := self.flat.guard_keys[position], Closed):
            is_tail = key.form is Form.DYNAMIC
            return self._tail(position) if is_tail else Opaque(self.boxed(position), item)
        if key is bool:
            return self._scalar(position, context)
        if isinstance(key, Packed):
            return self._packed(position, key)
        is_call = type(item) is not ArraySpec or key == (ArraySpec, item)
        kind, _, parts = dissect(item, is_call)
        match kind:
            case Kind.SCALAR:
                return self._scalar(position, context)
            case Kind.ARRAY:
                return self._array(position, context)
            case Kind.CONTAINER:
                return self._container(position, context)
            case Kind.FUNCTION:
                return self._function(position, context.inside(static=True, strict=False))
            case Kind.OPAQUE:
                return Opaque(self.boxed(position), item)
            case Kind.STATIC:
                return item
        made = [self._next(context) for _ in parts]
        if kind is Kind.METHOD:
            return self.trace.call(getattr, made[0], item.__name__)
        if isinstance(item, functools.partial):
            return functools.partial(made[0], *made[1], **made[2])
        return made[0] if kind is Kind.WRAPPER else type(item)(*made)

    def _scalar(self, position: int, context: _Context) -> Any:
        item, leaf = self.flat.items[position], context.leaf(position)
        fixed, varying = (
            self.trace.decisions[Topic.SPECIALISED],
            self.trace.decisions[Topic.VARYING],
        )
        if leaf in fixed or (context.static and leaf not in varying):
            self.specialised[position] = leaf
            return item
        if len(self.trace.scalar_inputs) == _MOST_SCALARS:
            raise refuse(
                f"`{context.name}` holds more than {_MOST_SCALARS:,} separate numbers",
                "convert it with `np.asarray` before the call",
            )
        dtype = as_dtype(np.asarray(item).dtype)
        value = self.parameter(ArrayType((), dtype), Scalar(position, dtype))
        self.trace.scalar_inputs[value], self.trace.example_values[value] = leaf, item
        return TracedScalar(value, type(item) in PYTHON_NUMBERS)

    def _container(self, position: int, context: _Context) -> Any:
        shape, _ = structures.split(self.flat.items[position])
        self.on_user_class(shape.cls)
        if shape.attributes:
            context = context.inside(strict=False)
        parts = [context.inside(path=context.path + step) for step in structures.steps(shape)]
        if not structures.is_fillable(shape.cls):
            return structures.join(shape, list(map(self._next, parts)))
        copy = self._note(position, structures.blank(shape))
        self.trace.origins[id(copy)] = frozenset([self._site(position)])
        made, places = [], []
        for part in parts:
            places.append(context.cursor[0])
            made.append(self._next(part))
        self.mutable.append((position, (shape, made), places))
        return structures.fill(copy, shape, made)

    def _site(self, position: int) -> InputSite:
        return InputSite(position, self.flat.context(position))

    def _tail(self, position: int) -> Tail:
        trace, site = self.trace, self._site(position)
        before = self.parameter(ArrayType((), INDEX), Length(position))
        before.low, before.high = 0, 2**62
        with trace.at_root():
            added = trace.born(placement.placed_at(trace.born([]), ("added", site)), is_input=True)
        self.tails[position] = Tail(
            trace.decisions.representations[site], TracedScalar(before, True), added
        )
        return self.tails[position]

    def _packed(self, position: int, key: Packed) -> Any:
        trace, site, dtype = self.trace, self._site(position), np.dtype(key.cls)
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
            Representation(Form.DYNAMIC, need).given_to([self._site(position)])
        )
        self.trace.decisions.restart_if_changed()
        return need

    def _function(self, position: int, context: _Context) -> FunctionType:
        real: FunctionType = self.flat.items[position]
        rewritten, names = functions.rewritten(real), real.__code__.co_freevars
        # A recursive closure meets itself among its cells, so it must exist before they do.
        early = functools.partial(_forward, self.stand_ins, position)
        self.stand_ins[position] = early
        cells = {name: self._next(context.inside(name=name, path=name)) for name in names}
        defaults, keyword_defaults, attributes = (self._next(context) for _ in range(3))
        namespace: dict[str, Any] = self.namespace(real.__globals__)
        if rewritten:
            self.definitions.update(rewritten.nested)
        else:
            namespace, cells = self.unsourced(self.namespace(real.__globals__), cells)
        code = rewritten.code if rewritten else real.__code__
        made = functions.make_function(code, namespace, cells, defaults, keyword_defaults)
        made.__dict__, made.__name__, made.__doc__ = attributes, real.__name__, real.__doc__
        return made

    def _array(self, position: int, context: _Context) -> Any:
        array = self.flat.items[position]
        dtype = array.dtype.newbyteorder("=") if array.dtype.byteorder in "<>" else array.dtype
        is_spec = isinstance(array, ArraySpec | DeviceArray)
        if not (is_spec or type(array) in (np.ndarray, np.memmap)) or dtype not in DTYPES:
            if not context.strict:
                return Opaque(self.boxed(position), array)
            raise refuse(
                f"`{context.name}` holds a {type(array).__name__} of dtype {array.dtype}, which "
                "cannot be compiled",
                "pass a plain `numpy.ndarray` of bools, integers, floats or complex numbers",
            )
        names = (self.flat.dynamic or {}).get(id(array), {})
        shape = tuple(
            self._size(names[axis], position, axis) if axis in names else int(size)
            for axis, size in enumerate(array.shape)
        )
        order = tuple(range(len(shape)))
        if not is_spec and not array.flags.c_contiguous:
            order = layout.memory_order(array.ndim, [(array.shape, array.strides)])
            order = order if not array.flags.f_contiguous else tuple(reversed(range(array.ndim)))
        is_dense = is_spec or array.flags.c_contiguous or array.flags.f_contiguous
        strides = layout.dense_strides(shape, dtype.itemsize, order) if is_dense else array.strides
        writeable = is_spec or array.flags.writeable
        for group in self.groups:
            if position in dict(group):
                return self._member(group, position, shape, strides, context)
        stored = ArrayType(tuple(shape[axis] for axis in order), as_dtype(dtype))
        is_direct = is_spec or (is_dense and array.flags.aligned and array.dtype.isnative)
        fetch = Stored(position, None if order == tuple(range(len(shape))) else order)
        traced = TracedArray.over(self._cell(stored, (position,), fetch, is_direct), order)
        self.arrays[traced.cell].order = order
        traced.cell.is_swapped = not array.dtype.isnative
        traced.byte_strides = strides
        traced.writeable, traced.cell.read_only = writeable, not writeable
        return traced

    def _size(self, name: str, position: int, axis: int) -> Dim:
        if name not in self._sizes:
            value = self.parameter(ArrayType((), INDEX), Size(position, axis))
            value.low, value.high = 0, 2**62
            self.trace.example_values[value] = self.flat.items[position].shape[axis]
            self._sizes[name] = value.dim
        return self._sizes[name]

    def _cell(
        self, type: ArrayType, positions: tuple[int, ...], stored: Fetch, direct: bool
    ) -> Cell:
        parameter = self.parameter(type, stored if direct else Copied(stored, type.dtype))
        cell = Cell(parameter)
        cell.birth = -1
        self.arrays[cell] = ArrayInput(cell, parameter, positions, stored, direct)
        return cell

    def _member(
        self, group: Group, position: int, shape: dims.Shape, strides: dims.Shape, context: _Context
    ) -> TracedArray:
        """One of several overlapping arrays, as a view on the memory that they all lie in."""
        items, offset = self.flat.items, dict(group)[position]
        array, first = items[position], items[min(dict(group))]
        steps = [divmod(step, array.itemsize) for step in (offset, *array.strides)]
        is_plain = array.dtype == first.dtype and array.dtype.isnative and array.flags.aligned
        if not is_plain or any(rest for _, rest in steps) or shape != array.shape:
            raise refuse(
                f"`{context.name}` overlaps an array that is written, and has another dtype or "
                "alignment, or a dynamic axis",
                "pass a copy of one of them",
            )
        if group not in self._spans:
            stored = functools.partial(memory.span, group=group)
            whole = ArrayType(stored(items).shape, as_dtype(array.dtype))
            self._spans[group] = self._cell(whole, tuple(dict(group)), stored, True)
        start, *moves = (step for step, _ in steps)
        window = Window.of(shape, [start + sum(n * dims.axis(at) for at, n in enumerate(moves))])
        cell, writeable = self._spans[group], array.flags.writeable
        return TracedArray(
            cell, [Windowed(window)], shape, strides, offset=offset, writeable=writeable
        )


def _forward(stand_ins: Mapping[int, Any], position: int, /, *args: Any, **kwargs: Any) -> Any:
    return current().call(stand_ins[position], *args, **kwargs)
