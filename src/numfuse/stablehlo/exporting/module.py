"""A graph as a StableHLO module.

`@main` takes the graph's parameters, except the sizes of dynamic axes. It returns the graph's
results, the true size of each padded axis among them, and the status if anything can fail.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.ir.graph import Graph, Value
from numfuse.ir.standalone import Role, Standalone
from numfuse.ir.types import INDEX, INDEX_SCALAR, ArrayType
from numfuse.ops.effects import Check
from numfuse.stablehlo.exporting import (  # noqa: F401  (They fill the table.)
    control,
    fourier,
    indexing,
    linear_algebra,
    sparse,
    views,
)
from numfuse.stablehlo.exporting.builder import Function, Tensor, TextBlock, inside, simple
from numfuse.stablehlo.exporting.capacities import Capacities, Guess, dynamic_axes
from numfuse.stablehlo.exporting.faults import STATUS, FaultSite, Slot
from numfuse.stablehlo.exporting.host import HostStep, may_run_on_host
from numfuse.stablehlo.exporting.lowering import Consumer, Exporter
from numfuse.stablehlo.exporting.syntax import location, quoted


@dataclass(frozen=True)
class Module:
    text: str
    padded: Sequence[tuple[int, int]]  # The result and the axis that each returned size is for.
    slots: Sequence[Slot]  # What is returned after those: the status, and the checks' details.
    sites: Sequence[FaultSite]
    objects: Sequence[Any]
    callbacks: Sequence[HostStep]
    takes_caller: bool  # As a last parameter, which it hands to the callbacks.
    has_guesses: bool


class _Writer:
    def __init__(self, graph: Graph, target: Consumer, guesses: Mapping[Guess, int] | None) -> None:
        self.graph, self.target = graph, target
        self.block = TextBlock(Function(overrides=target.overrides), ChainMap())
        with inside(self.block):
            self.lowering = lowering = Exporter(target, Capacities(graph, guesses))
            axes = dynamic_axes(graph)
            self.parameters = [value for value in graph.parameters if value not in axes]
            for value in self.parameters:
                lowering.tensors[value] = self.block.parameter(lowering.type(value))
            for value in axes:
                lowering.tensors[value] = self._measured(value)
            if target.call_host and any(map(may_run_on_host, graph.walk())):
                lowering.caller = self.block.parameter(INDEX_SCALAR)
            self.results = lowering.run(graph)
            self.block.function.where = None
            self.results += lowering.sizes(graph.results)
        self.padded = [
            (position, axis)
            for position, value in enumerate(graph.results)
            for axis, size in enumerate(value.shape)
            if lowering.is_padded(size)
        ]

    def _measured(self, size: Value) -> Tensor:
        owner = next(value for value in self.parameters if size.dim in value.shape)
        operands, type = [self.lowering.tensors[owner]], ArrayType((), np.dtype(np.int32))
        suffix = f", dim = {owner.shape.index(size.dim)}"
        return simple("get_dimension_size", operands, type, suffix).convert(INDEX)

    def text(
        self,
        slots: Sequence[Slot],
        parameters: Sequence[str] = (),
        results: Sequence[str] = (),
        attributes: str = "",
    ) -> str:
        """Parameters and results may be given names."""
        outputs = [*self.results, *(self.lowering.faults.slots[slot] for slot in slots)]
        self.block.finish(outputs, "return")
        inputs = [f"{tensor.name}: {tensor.spelling}" for tensor in self.block.parameters]
        types = [tensor.spelling for tensor in outputs]
        for entries, names in ((inputs, parameters), (types, results)):
            for position, name in enumerate(names):
                entries[position] += f" {{numfuse.name = {quoted(name)}}}"
        attributes = ", ".join(filter(None, [self.target.attributes, attributes]))
        name = "".join(c if c.isascii() and c.isalnum() else "_" for c in self.graph.name)
        lines = [
            f"module @{quoted(name)} {f'attributes {{{attributes}}} ' if attributes else ''}{{",
            f"  func.func public @main({', '.join(inputs)}) -> ({', '.join(types)}) {{",
            *(f"    {line}" for line in self.block.lines),
            "  }",
            *self.block.function.definitions,
            "}",
            *(f"{alias} = {location(at)}" for at, alias in self.block.function.locations.items()),
        ]
        return "\n".join(lines) + "\n"


def lower(graph: Graph, target: Consumer, guesses: Mapping[Guess, int] | None = None) -> Module:
    """The module for a back end, which also returns the details of the check that failed."""
    writer = _Writer(graph, target, guesses)
    lowering, slots = writer.lowering, list(writer.lowering.faults.slots)
    return Module(
        text=writer.text(slots),
        padded=writer.padded,
        slots=slots,
        sites=lowering.sites,
        objects=lowering.objects,
        callbacks=lowering.callbacks,
        takes_caller=lowering.caller is not None,
        has_guesses=any(site.guessed for site in lowering.sites),
    )


def standalone_text(standalone: Standalone, target: Consumer | None = None) -> str:
    graph, ports = standalone.graph, standalone.parameters
    writer = _Writer(graph, target or Consumer(fast_math=standalone.fast_math), None)
    results = [*standalone.results, *(ports[at].name for _, at in sorted(graph.writes.items()))]
    results += [f"{results[position]}.shape[{axis}]" for position, axis in writer.padded]
    parameters = [port.name for port in ports if port.role is not Role.SIZE]
    if not (sites := writer.lowering.sites):
        return writer.text([], parameters, results)
    checks = f"numfuse.checks = [{', '.join(quoted(_described(site)) for site in sites)}]"
    return writer.text([STATUS], parameters, [*results, "status"], checks)


def _described(site: FaultSite) -> str:
    check, where = site.node.op, site.node.location
    assert isinstance(check, Check)
    place = f"{where.file}:{where.line}: " if where else ""
    return f"{place}{check.kind.__name__}: {check.message}"
