"""Branches, loops, checks and constants."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from numfuse.ir import dims
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Node
from numfuse.ir.types import INDEX_SCALAR, OBJECT
from numfuse.ops import build
from numfuse.ops.control import FOREVER, If, Loop
from numfuse.ops.effects import Check
from numfuse.ops.sources import Constant, DimValue, Iota, Undefined
from numfuse.stablehlo.exporting.arrays import iota, resize
from numfuse.stablehlo.exporting.builder import (
    Tensor,
    constant,
    full,
    inside,
    new_block,
    operation,
    region,
    scalar,
)
from numfuse.stablehlo.exporting.faults import Faults
from numfuse.stablehlo.exporting.lowering import Exporter, lowers


@lowers(Constant)
def _constant(lowering: Exporter, op: Constant, node: Node) -> Tensor:
    array = op.reference()
    if array.dtype != OBJECT:
        return constant(array)
    lowering.objects.append(array[()])
    return scalar(len(lowering.objects) - 1)


@lowers(Undefined)
def _undefined(lowering: Exporter, op: Undefined, node: Node) -> Tensor:
    return full(lowering.type(node.result))


@lowers(DimValue)
def _dim_value(lowering: Exporter, op: DimValue, node: Node) -> Tensor:
    return scalar(node.result.dim)


@lowers(Iota)
def _iota(lowering: Exporter, op: Iota, node: Node) -> Tensor:
    return iota(lowering.type(node.result).shape)


@lowers(Check)
def _check(lowering: Exporter, op: Check, node: Node) -> list[Tensor]:
    holds, *details = lowering.operands()
    lowering.require(holds, [*details, *lowering.sizes(node.operands)])
    return []


def _roomiest(*shapes: Shape) -> Shape:
    largest = shapes[0]
    for shape in shapes[1:]:
        largest = tuple(map(dims.maximum, largest, shape))
    return largest


def _resized(tensors: Sequence[Tensor], shapes: Sequence[Shape]) -> list[Tensor]:
    return [resize(tensor, shape) for tensor, shape in zip(tensors, shapes, strict=True)]


@lowers(If)
def _if(lowering: Exporter, op: If, node: Node) -> list[Tensor]:
    sides = [functools.partial(lowering.run, side) for side in node.regions]
    return branch(lowering, lowering.operand(node.operands[0]), sides)


def branch(
    lowering: Exporter, condition: Tensor, sides: Sequence[Callable[[], list[Tensor]]]
) -> list[Tensor]:
    outer, clear = lowering.faults, lowering.faults.is_clear()
    blocks, results, faults = [new_block(), new_block()], [], [Faults(clear), Faults(clear)]
    for side, block, own in zip(sides, blocks, faults, strict=True):
        with inside(block):
            lowering.faults = own
            results.append(side())
    lowering.faults = outer
    shapes = [_roomiest(a.shape, b.shape) for a, b in zip(*results, strict=True)]
    slots = list({**faults[0].slots, **faults[1].slots})
    for block, tensors, own in zip(blocks, results, faults, strict=True):
        with inside(block):
            block.finish(ends := [*_resized(tensors, shapes), *own.values(slots)])
    joined = operation("if", [condition], [end.type for end in ends], regions=blocks)
    outer.add(dict(zip(slots, joined[len(shapes) :], strict=True)))
    return joined[: len(shapes)]


@lowers(Loop)
def _loop(lowering: Exporter, op: Loop, node: Node) -> list[Tensor]:
    """The state is the index, what is carried, whether to go on, and the last trip's faults."""
    (body,), outer = node.regions, lowering.faults
    count, proceed, *initial = (lowering.tensors[value] for value in node.operands)
    # With room for its next value too, an array grows in place.
    edges = zip(initial, body.parameters[1:], body.results[1:], strict=True)
    shapes = [_roomiest(x.shape, *(lowering.type(end).shape for end in ends)) for x, *ends in edges]
    state = [scalar(0), *_resized(initial, shapes)]
    clear = outer.is_clear()
    with inside(new_block()) as block:
        index, *carried = (block.parameter(tensor.type) for tensor in state)
        lowering.tensors.update(zip(body.parameters, [index, *carried], strict=True))
        lowering.faults = faults = Faults()
        lowering.check_guesses(lambda symbols: not symbols.isdisjoint(body.parameters))
        again, *following = lowering.run(body)
        ends = [index + 1, *_resized(following, shapes)]
        conditions: Any = (build.known(node.operands[1]), build.known(body.results[0]))
        may_stop = bool(clear or faults.slots or not all(conditions))
        if may_stop:
            still_clear = faults.is_clear()
            ends += [again & still_clear if still_clear else again, *faults.slots.values()]
        for end in ends[len(state) :]:
            block.parameter(end.type)
        block.finish(ends)
    lowering.faults, first_fault = outer, len(state) + 1
    if may_stop:
        state += [proceed & clear if clear else proceed, *Faults().values(list(faults.slots))]

    def goes_on(*now: Tensor) -> list[Tensor]:
        if not may_stop:
            return [now[0] < count]
        flag = now[first_fault - 1]
        return [flag if node.operands[0].dim == FOREVER else flag & (now[0] < count)]

    types = [INDEX_SCALAR, *(tensor.type for tensor in state[1:])]
    final = operation("while", state, types, regions=[region(types, goes_on), block])
    outer.add(dict(zip(faults.slots, final[first_fault:], strict=True)))
    return final[1 : first_fault - 1]
