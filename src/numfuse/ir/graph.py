"""The typed SSA graph, and the builder that operations append to.

A region sees the values of the regions around it. An int64 scalar can stand in a dimension, so a
node uses the values in its attributes and types as well as its operands: see `Node.uses`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Expr, Shape, Symbol
from numfuse.ir.exits import FrameState
from numfuse.ir.location import Location
from numfuse.ir.meshes import Grid
from numfuse.ir.types import INDEX_SCALAR, Array, ArrayType, DType


class Effect(enum.IntEnum):
    NONE = 0
    CHECK = 1  # May raise. Never dropped. With no frame state, ordered against host calls only.
    ORDERED = 2


class Value(Symbol):
    """A parameter of a region, or a result of a node."""

    __match_args__ = ("producer",)

    def __init__(self, type: ArrayType, region: Region, producer: Node | None = None) -> None:
        super().__init__()
        self.type = type
        self.region = region
        self.producer = producer
        self.expression: Dim | None = None

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def dim(self) -> Dim:
        """This int64 scalar as a dimension, seeing through the arithmetic that made it."""
        return dims.of(self) if self.expression is None else self.expression

    def __repr__(self) -> str:
        return f"%{self.serial}"


class Carry(NamedTuple):
    """A loop-carried value, under its four names."""

    initial: Value  # The loop's operand.
    parameter: Value  # At the start of the body.
    following: Value  # At the end of the body.
    result: Value  # After the loop.


@dataclass(frozen=True)
class Trips:
    """A region runs with `index` from 0 to `limit - 1`, until one of the `conditions` is false."""

    index: Value
    limit: Value
    conditions: Sequence[Value]


class Primitive:
    """An operation. Its attributes are the fields of a frozen dataclass: see `primitive`.

    Passes ask an operation for its *traits*, not for its class. Each default is the cautious
    answer, so a new operation is compiled correctly before it declares any. Once it sets
    `is_total`, say, it can be hoisted past a check and can run on both sides of a batched branch,
    with no change to either pass.
    """

    effect: ClassVar[Effect] = Effect.NONE
    # Each element of the result comes from the operands' elements at the same position.
    is_pointwise: ClassVar[bool] = False
    # The result consists of elements of the first operand: a view, a reshape or a gather.
    reindexes: ClassVar[bool] = False
    # The result is the first operand with some elements changed, so it can take over its memory.
    updates_base: ClassVar[bool] = False
    # Each element of the result combines the elements along some axes, which the result lacks.
    is_reduction: ClassVar[bool] = False
    # The result holds its one operand's numbers, rearranged or in another dtype.
    copies_operand: ClassVar[bool] = False
    # It is defined for all operands, whatever the checks before it have found: see `may_fail`.
    is_total: ClassVar[bool] = False
    # It is a contraction or a matrix routine: it sums products, in an order of its own choice.
    sums_products: ClassVar[bool] = False
    # It means something to differentiation alone, and works element by element.
    is_marker: ClassVar[bool] = False
    # A back end does it by calling a whole function, such as a sort or a factorisation.
    calls_library: ClassVar[bool] = False
    # The ranks of a mesh have to run it together.
    is_collective: ClassVar[bool] = False
    # It has regions, and describes them by `flows`, `carries`, `controls` and `trips`.
    runs_regions: ClassVar[bool] = False
    # Transforming it means transforming its regions, since it brings no rules of its own.
    is_transparent: ClassVar[bool] = False
    state: FrameState | None = None  # Only an exit can have one.
    mesh: Grid | None = None  # With one, it has to be partitioned before it can run.
    symbol: str | None = None  # The C function that a back end may call in place of the host.

    def infer(self, *operands: Any, **unused: Any) -> ArrayType | tuple[ArrayType, ...]:
        """The result types for these operand types. Raises GraphError if they do not fit."""
        raise NotImplementedError

    def reference(self, *operands: Any, **unused: Any) -> Any:
        """The result, computed by NumPy. The dimensions in the attributes are ints by now."""
        raise NotImplementedError

    def result_types(self, operands: Sequence[Value], regions: Sequence[Region]) -> list[ArrayType]:
        types = self.infer(*(operand.type for operand in operands))
        return [types] if isinstance(types, ArrayType) else list(types)

    def as_dim(self, *operands: Value) -> Dim | None:
        """The int64 scalar result as an expression, where it has one."""
        return None

    def counts_to(self, node: Node) -> Dim | None:
        """If its elements are positions along an axis, that axis's length. For range analysis."""
        return None

    @property
    def title(self) -> str:
        """What messages call it: as near to NumPy's name as it has one."""
        return getattr(self, "name", None) or type(self).__name__.lower()

    @property
    def combiner(self) -> str | None:
        """The binary function by which it combines elements, if it has one."""
        return getattr(self, "combine", None)

    @property
    def is_generated(self) -> bool:
        """Whether its array needs no memory, since each element follows from its position."""
        return False

    @property
    def is_cheap(self) -> bool:
        """Whether it takes about one instruction for each element, and cannot fault."""
        return False

    @property
    def is_locally_constant(self) -> bool:
        """Whether its derivative is zero wherever it has one."""
        return False

    @property
    def contents(self) -> Array | None:
        """Its result, if that is at hand while compiling."""
        return None

    @property
    def raises(self) -> type[BaseException] | None:
        """The exception that it is there to raise."""
        return None

    def may_fail(self, node: Node) -> bool:
        """Whether the node may raise, fault or never end, if run where it was not asked for."""
        if self.is_generated:
            return not node.has_valid_sizes
        return not (self.is_total or self.is_pointwise or self.is_reduction)

    def choices(self, node: Node) -> Sequence[Value]:
        """The operands among which the first one chooses each element of the result."""
        return ()

    def controls(self, node: Node) -> Sequence[Value]:
        """The conditions and counts that decide which of the node's regions run, and how often."""
        return ()

    def trips(self, node: Node) -> Trips | None:
        """How the node repeats its region. None if no region runs more than once."""
        return None

    def with_types(self, types: Iterable[ArrayType]) -> Self:
        """This operation, for regions that have been rebuilt to give results of these types."""
        return self

    def flows(self, node: Node) -> Sequence[tuple[Value, Value]]:
        """Each `(source, target)` in which a value is copied into or out of the node's regions."""
        return ()

    def carries(self, node: Node) -> Sequence[Carry]:
        """The values that one run of the node's region hands to the next."""
        return ()

    def map_dims(self, convert: Callable[[Dim], Dim]) -> Self:
        """This operation with the values in its dimensions replaced by `convert`."""
        if not self.dim_values:
            return self
        op: Any = type(self)(*(_map_dims(old, convert) for old in self.attributes().values()))
        mapped: Self = dataclasses.replace(op, state=self.state) if self.state else op
        return mapped

    def attributes(self) -> dict[str, Any]:
        this: Any = self
        return {name: getattr(self, name) for name in this.__match_args__}

    @functools.cached_property
    def dim_values(self) -> tuple[Value, ...]:
        this: Any = self
        found = _run_time_dims([getattr(self, name) for name in this.__match_args__])
        return tuple(values_in(found)) if found else ()

    def __call__(self, *operands: Value) -> Value:
        (result,) = emit(self, operands).results
        return result


_Op = TypeVar("_Op", bound=Primitive)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def primitive(cls: type[_Op]) -> type[_Op]:
    return dataclass(frozen=True)(cls)


def _run_time_dims(attributes: Iterable[Any]) -> list[Dim]:
    """Those that `_map_dims` would convert."""
    found: list[Dim] = []
    for attribute in attributes:
        if isinstance(attribute, Expr):
            found.append(attribute)
        elif isinstance(attribute, ArrayType):
            found += _run_time_dims(attribute.shape)
        elif type(attribute) is tuple:
            found += _run_time_dims(attribute)
    return found


def _map_dims(attribute: Any, convert: Callable[[Dim], Dim]) -> Any:
    if isinstance(attribute, Expr):
        return convert(attribute)
    if isinstance(attribute, ArrayType):
        return attribute.with_shape(_map_dims(attribute.shape, convert))
    if type(attribute) is tuple:
        return tuple(_map_dims(item, convert) for item in attribute)
    return attribute


def values_in(shape: Iterable[Dim]) -> Iterator[Value]:
    """The values that these dimensions mention."""
    for dim in shape:
        if isinstance(dim, Expr):
            yield from (symbol for symbol in dims.symbols(dim) if isinstance(symbol, Value))


@dataclass(eq=False)
class Node:
    op: Primitive
    operands: tuple[Value, ...]
    regions: tuple[Region, ...] = ()
    location: Location | None = None
    results: tuple[Value, ...] = ()

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The operands, without those of a frame state."""
        state = self.op.state
        return self.operands[: len(self.operands) - state.count] if state else self.operands

    @property
    def saved(self) -> tuple[Value, ...]:
        """The operands of the frame state."""
        return self.operands[len(self.inputs) :]

    @functools.cached_property
    def effect(self) -> Effect:
        if not self.regions:
            return self.op.effect
        inner = (node.effect for region in self.regions for node in region.nodes)
        return max([self.op.effect, *inner])

    @property
    def has_valid_sizes(self) -> bool:
        """Whether no size of its one result can be negative, whatever the checks before it find."""
        given = {size for operand in self.operands for size in operand.shape}
        return all(size in given or dims.nonnegative(size) for size in self.result.shape)

    @property
    def nested(self) -> Iterator[Node]:
        """Every node in its regions, at any depth."""
        return (node for region in self.regions for node in region.walk())

    @property
    def calls_host(self) -> bool:
        """Whether the operation, or anything in its regions, calls back into Python."""
        return self.effect is Effect.ORDERED

    @property
    def is_pure(self) -> bool:
        """Whether neither the operation nor anything in its regions has an effect."""
        return self.effect is Effect.NONE

    def sources(self) -> dict[Value, list[Value]]:
        """For each result, and each parameter of its regions, the values that flow into it."""
        found: dict[Value, list[Value]] = {}
        for source, target in self.op.flows(self):
            found.setdefault(target, []).append(source)
        return found

    @functools.cached_property
    def height(self) -> int:
        """How many levels of regions lie inside it."""
        return max((1 + node.height for region in self.regions for node in region.nodes), default=0)

    @functools.cached_property
    def uses(self) -> tuple[Value, ...]:
        """Every outside value that this node needs, its regions included, once each."""
        found = [*self.operands, *self.op.dim_values]
        for region in self.regions:
            found += region.free_values()
        found += values_in(dim for value in (*found, *self.results) for dim in value.shape)
        return tuple(value for value in dict.fromkeys(found) if value.producer is not self)


@dataclass(eq=False)
class Region:
    """Nodes in execution order. Once built, a region does not change."""

    parameters: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def parameter(self, type: ArrayType) -> Value:
        self.parameters.append(Value(type, self))
        return self.parameters[-1]

    def existing(self, op: Primitive, operands: tuple[Value, ...]) -> Node | None:
        """A node that `emit` may return in place of a new one. A plain region offers none."""
        return None

    def append(self, node: Node) -> None:
        self.nodes.append(node)

    def free_values(self) -> list[Value]:
        edge = [*self.parameters, *self.results]
        used = [value for node in self.nodes for value in node.uses]
        used += [*self.results, *values_in(dim for value in edge for dim in value.shape)]
        return [value for value in dict.fromkeys(used) if value.region is not self]

    def walk(self) -> Iterator[Node]:
        """Every node, those of nested regions included."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()


@dataclass(eq=False)
class Graph(Region):
    """A whole program. Arrays that are written overlap neither each other nor themselves."""

    name: str = "main"
    # Result position -> the parameter, of the same type, whose memory must hold it on return.
    writes: dict[int, int] = field(default_factory=dict)
    # Parameter position -> its strides in bytes, unless its memory is C-ordered. They change no
    # value, so only lowering reads them. In them, `dims.result(k)` stands for parameter `k`.
    strides: dict[int, Shape] = field(default_factory=dict)
    # Result position -> that of a boolean result. Where that is false, the caller does not look at
    # this one, so a back end may give any array in its place.
    optional: dict[int, int] = field(default_factory=dict)

    def blank(self) -> Graph:
        """An empty graph, to be given the same parameters and results."""
        writes, strides, optional = dict(self.writes), dict(self.strides), dict(self.optional)
        return Graph(name=self.name, writes=writes, strides=strides, optional=optional)

    def strides_of(self, position: int) -> Shape:
        """In terms of the graph's own parameters."""
        parameters = tuple(value.dim for value in self.parameters)
        return tuple(dims.fill(stride, "r", parameters) for stride in self.strides[position])


Locator = Callable[[], Location | None]
_region: ContextVar[Region] = ContextVar("region")
_locator: ContextVar[Locator] = ContextVar("locator", default=lambda: None)
_Region = TypeVar("_Region", bound=Region)


@contextlib.contextmanager
def building(region: _Region) -> Iterator[_Region]:
    """Append the nodes that are emitted inside the block to `region`."""
    token = _region.set(region)
    try:
        yield region
    finally:
        _region.reset(token)


@contextlib.contextmanager
def located(locate: Locator) -> Iterator[None]:
    """Give the nodes that are emitted inside the block the location that `locate` finds."""
    token = _locator.set(locate)
    try:
        yield
    finally:
        _locator.reset(token)


def current_region() -> Region:
    return _region.get()


def emit(op: Primitive, operands: Iterable[Value], regions: Iterable[Region] = ()) -> Node:
    region = _region.get()
    operands = tuple(operands)
    if same := region.existing(op, operands):
        return same
    node = Node(op, operands, tuple(regions), _locator.get()())
    results: list[Value] = []
    for declared in op.result_types(node.operands, node.regions):
        results.append(Value(bind_results(declared, results), region, node))
    node.results = tuple(results)
    if len(results) == 1 and not results[0].type.shape and results[0].type == INDEX_SCALAR:
        results[0].expression = op.as_dim(*node.operands)
    region.append(node)
    return node


def bind_results(declared: ArrayType, results: Sequence[Value]) -> ArrayType:
    """A declared type, with each `dims.result(k)` replaced by `results[k]`."""
    if not results or all(isinstance(dim, int) for dim in declared.shape):
        return declared
    known = {position: value.dim for position, value in enumerate(results)}
    return declared.map_dims(lambda dim: dims.fill(dim, "r", known))


def reachable(starts: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """These values, and all that repeated steps lead to, once each."""
    found = dict.fromkeys(starts)
    pending = list(found)
    while pending:
        for value in step(pending.pop()):
            if value not in found:
                found[value] = None
                pending.append(value)
    return list(found)
