"""Gives a captured call the plain interface that an exported function has."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.boundary.fetchers import PackedList, Scalar, Size
from numfuse.frontend.boundary.signature import FlatInputs, Kind, kind_of
from numfuse.frontend.boundary.sources import Contents, Fact, Member
from numfuse.frontend.program import Program
from numfuse.ir.exits import Stores
from numfuse.ir.graph import Graph, Node, Value, building, emit
from numfuse.ir.rewrite import Cloner
from numfuse.ir.standalone import Port, Role
from numfuse.ops import build
from numfuse.ops.effects import Snapshot
from numfuse.passes.dead_code import remove_dead_code


def refuse_host_calls(graph: Graph) -> None:
    for node in graph.walk():
        if node.calls_host and not node.regions:
            raise CaptureError(
                f"`{node.op.title}` runs in Python, so this function cannot be exported",
                node.location,
                "take it out of the function, or pass its result as an argument",
            )


def fixed_arguments(
    program: Program, flat: FlatInputs, arguments: Collection[int]
) -> dict[str, object]:
    specialised = {position for position, _, _ in program.guards.specialised}
    start = len(flat.items) - len(program.guards.reads)
    reads = enumerate(program.guards.reads, start)
    facts = {at for at, (source, _) in reads if isinstance(source, Contents | Fact | Member)}
    return {
        program.names[at]: flat.items[at]
        for at in sorted(set(arguments) - facts)
        if at in specialised
        or (flat.guard_keys[at] is not bool and kind_of(flat.items[at], False) is Kind.STATIC)
    }


class _Home(NamedTuple):
    """The parameter that takes the place of a written one."""

    parameter: Value
    position: int
    axes: tuple[int, ...]  # These turn a value in the old one's memory order into C order.


class _Detacher(Cloner):
    """Makes snapshots speak of the new parameters."""

    def __init__(self, old: Graph) -> None:
        super().__init__()
        self._parameters = old.parameters
        self.homes: dict[Value, _Home] = {}

    def visit(self, node: Node) -> Sequence[Value]:
        if not isinstance(op := node.op, Snapshot):
            return super().visit(node)
        # Any operand that the stores do not name is a parameter which is to be left intact.
        homes = self.homes
        saved = [homes[old].parameter if old in homes else self.value(old) for old in node.operands]
        if isinstance(op.restore, Stores):
            arrays = [(homes[self._parameters[at]], item) for at, item in op.restore.arrays]
            for home, contents in arrays:
                for at in (contents.own, *(value for _, value in contents.twins)):
                    saved[at] = build.transpose(self.value(node.operands[at]), home.axes)
                for flag, _ in contents.twins:
                    saved[flag] = self.value(node.operands[flag])
            stores = Stores(tuple((home.position, contents) for home, contents in arrays))
            op = dataclasses.replace(op, restore=stores)
        return emit(op, saved).results


def detach(
    program: Program, flat: FlatInputs, arguments: Collection[int], embed: bool
) -> tuple[Graph, Sequence[Port]]:
    """`arguments` are their positions. Other numbers become constants, and with `embed` so do other
    arrays, unless they are written."""
    for group in program.groups:
        names = " and ".join(f"`{program.names[at]}`" for at, _ in group)
        raise CaptureError(
            f"{names} overlap and are written, so this function cannot be exported",
            hint="use one array, and slice it inside the function",
        )
    old, cloner = program.graph, _Detacher(program.graph)
    ports: list[Port] = []
    used = {*old.results, *(value for node in old.nodes for value in node.uses)}
    written = {old.parameters[at]: result for result, at in old.writes.items()}
    restored: dict[int, tuple[int, ...]] = {}
    with building(Graph(name=old.name)) as graph:
        for value, fetch, port in sorted(_ports(program, flat, arguments), key=_rank):
            is_constant = isinstance(fetch, Scalar) or (embed and value not in written)
            if port is None or (port.role is Role.CAPTURED and value not in used):
                if value in used:
                    raise CaptureError(
                        "this function needs a Python object, so it cannot be exported",
                        next((node.location for node in old.walk() if value in node.uses), None),
                        "pass arrays and numbers, or containers of them",
                    )
            elif port.role is Role.CAPTURED and is_constant:
                cloner.copies[value] = build.constant(np.array(fetch(flat.items)))
            else:
                order = program.orders.get(value, tuple(range(value.ndim)))
                axes = tuple(map(int, np.argsort(order)))
                type = cloner.type(value.type.with_shape(tuple(value.shape[at] for at in axes)))
                parameter = graph.parameter(type)
                cloner.keep_bounds(value, parameter)
                if value in written:
                    graph.writes[written[value]] = len(ports)
                    restored[written[value]] = axes
                    cloner.homes[value] = _Home(parameter, len(ports), axes)
                ports.append(port)
                is_permuted = order != tuple(range(value.ndim))
                cloner.copies[value] = (
                    build.transpose(parameter, order) if is_permuted else parameter
                )
        cloner.run(old.nodes)
        graph.results = [
            build.transpose(value, restored[at]) if at in restored else value
            for at, value in enumerate(cloner.values(old.results))
        ]
    return remove_dead_code(graph), ports


def _rank(entry: tuple[Value, Any, Port | None]) -> int:
    role = entry[2].role if entry[2] else None
    return 0 if role is Role.SIZE else 2 if role is Role.CAPTURED else 1


def _ports(
    program: Program, flat: FlatInputs, arguments: Collection[int]
) -> Iterator[tuple[Value, Any, Port | None]]:
    for value, fetch in zip(program.graph.parameters, program.fetchers, strict=True):
        port = None
        if isinstance(fetch, Size):
            port = Port(flat.labels(fetch.position)[fetch.axis].symbol, Role.SIZE)
        elif isinstance(fetch, Scalar):
            role = Role.NUMBER if fetch.position in arguments else Role.CAPTURED
            port = Port(program.names[fetch.position], role)
        elif isinstance(fetch, PackedList) or value in program.positions:
            at = fetch.position if isinstance(fetch, PackedList) else program.positions[value]
            port = Port(program.names[at], Role.ARRAY if at in arguments else Role.CAPTURED)
        yield value, fetch, port
