"""The table of rules, one for each primitive, and what a rule can ask for.

An axis whose size is known only at run time is padded at its end, with elements that mean nothing.
A rule that combines elements along such an axis masks them first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from numfuse.errors import Unsupported
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Node, Primitive, Region, Value, values_in
from numfuse.ir.types import INDEX, OBJECT, ArrayType
from numfuse.ops.tables import Table
from numfuse.stablehlo.exporting.arrays import iota, resize
from numfuse.stablehlo.exporting.builder import Tensor, constant, current_function, scalar, where
from numfuse.stablehlo.exporting.capacities import Capacities
from numfuse.stablehlo.exporting.faults import STATUS, Faults, FaultSite, slots_for

Rule: TypeAlias = Callable[["Exporter", Any, Node], Tensor | Sequence[Tensor]]
_TABLE: Table[Tensor | Sequence[Tensor]] = Table()
RULES, lowers = _TABLE.rules, _TABLE.register


@dataclass(frozen=True)
class Consumer:
    """Who will compile the text. The default relies on nothing but the specification."""

    name: str = "StableHLO"
    rules: Mapping[type[Primitive], Rule] = field(default_factory=dict)  # In place of `RULES`.
    # Elementwise operations to do without, each with the codes of the dtypes: {"cbrt": "fd"}.
    lacking: Mapping[str, str] = field(default_factory=dict)
    # In place of "lu", "qr", "cholesky" and "triangular_solve": see `linear_algebra.py`.
    kernels: Mapping[str, Callable[..., list[Tensor]]] = field(default_factory=dict)
    # Wrappers for the functions that are marked `overridable`, such as `scatter`.
    overrides: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    # Emits a call of the module's callback with this number, on operands, for these types.
    call_host: Callable[[int, Sequence[Tensor], Sequence[ArrayType]], list[Tensor]] | None = None
    scatters_in_order: bool = False
    fast_math: bool = False
    attributes: str = ""  # The module's own.


class Exporter:
    def __init__(self, target: Consumer, capacities: Capacities) -> None:
        self.target = target
        self.capacities = capacities
        self.tensors = current_function().symbols  # They may have more room than they need.
        self.faults = Faults()
        self.sites: list[FaultSite] = []  # Status 1 is the first.
        self.objects: list[Any] = [None]  # A Python object travels as its position in here.
        self.callbacks: list[Any] = []
        self.caller: Tensor | None = None  # Tells a callback which call it serves.
        self.node: Node

    def is_padded(self, size: Dim) -> bool:
        return not self.capacities.is_exact(size)

    def capacity(self, size: Dim) -> Dim:
        """The length of an axis that holds this size, which the current node must mention."""
        if self.is_padded(size):
            return self.capacities.at[self.node][size]
        return max(size, 0) if isinstance(size, int) else size  # Negative after a failed check.

    def type(self, value: Value) -> ArrayType:
        dtype = INDEX if value.dtype == OBJECT else value.dtype
        return ArrayType(tuple(map(self.capacity, value.shape)), dtype)

    def operand(self, value: Value) -> Tensor:
        return resize(self.tensors[value], self.type(value).shape)

    def operands(self) -> list[Tensor]:
        """The current node's operands. Equal sizes have equal capacities."""
        return list(map(self.operand, self.node.operands))

    def within(self, x: Tensor, shape: Shape, axes: Iterable[int]) -> Tensor | None:
        """Where `x` is not padding along these axes, or None if that is everywhere."""
        masks = [iota(x.shape, at) < shape[at] for at in axes if self.is_padded(shape[at])]
        return functools.reduce(Tensor.__and__, masks) if masks else None

    def masked(self, value: Value, axes: Iterable[int], filler: Any) -> Tensor:
        """An operand, with `filler` as its padding along these axes."""
        x = self.operand(value)
        mask = self.within(x, value.shape, axes)
        return where(mask, x, constant(filler, x.dtype)) if mask else x

    def sizes(self, values: Iterable[Value]) -> list[Tensor]:
        """The true size of each padded axis."""
        return [scalar(size) for value in values for size in value.shape if self.is_padded(size)]

    def refuse(self, what: str, hint: str = 'use `backend="cpu"` for this function') -> Unsupported:
        return Unsupported(f"{self.target.name} cannot run {what}", self.node.location, hint)

    def require(
        self, holds: Tensor, details: Sequence[Tensor], guessed: Mapping[Dim, int] | None = None
    ) -> None:
        """Fail at the current node unless `holds`."""
        slots = slots_for(details)
        self.sites.append(FaultSite(self.node, slots, guessed or {}))
        status = where(holds, 0, constant(len(self.sites), STATUS[0].dtype))
        self.faults.add({STATUS: status, **dict(zip(slots, details, strict=True))})

    def check_guesses(self, is_due: Callable[[set[Value]], bool]) -> None:
        """Check the current node's guessed sizes, those whose symbols `is_due` accepts."""
        guessed = self.capacities.guessed.get(self.node, {})
        if due := {size: most for size, most in guessed.items() if is_due({*values_in([size])})}:
            fits = (scalar(size) <= most for size, most in due.items())
            self.require(functools.reduce(Tensor.__and__, fits), list(map(scalar, due)), due)

    def run(self, region: Region) -> list[Tensor]:
        """Lower a region whose parameters have their tensors."""
        function, outer = current_function(), getattr(self, "node", None)
        for node in region.nodes:
            self.node, function.where = node, node.location
            self._step(node)
        if outer:
            self.node, function.where = outer, outer.location
        return [self.tensors[value] for value in region.results]

    def _step(self, node: Node) -> None:
        own = {*node.results}
        inner = {value for region in node.regions for value in region.parameters}
        self.check_guesses(lambda symbols: not symbols & (own | inner))
        results = self._rule(node.op)(self, node.op, node)
        results = [results] if isinstance(results, Tensor) else results
        for value, tensor in zip(node.results, results, strict=True):
            room = zip(value.shape, tensor.shape, self.type(value).shape, strict=True)
            shape = [dims.maximum(has, n) if self.is_padded(size) else n for size, has, n in room]
            self.tensors[value] = resize(tensor, shape)
        self.check_guesses(lambda symbols: bool(symbols & own))

    def _rule(self, op: Primitive) -> Rule:
        for kind in type(op).__mro__:
            if rule := self.target.rules.get(kind) or RULES.get(kind):
                return rule
        raise self.refuse(f"the operation `{type(op).__name__}`")
