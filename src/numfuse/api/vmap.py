"""`vmap`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from numfuse.api.leaves import (
    Numbers,
    argument_name,
    describe,
    function_name,
    settled,
    type_error,
    value_error,
)
from numfuse.api.transformed import transformed
from numfuse.frontend.containers import ties, trees
from numfuse.frontend.containers.substitutes import Substitutes, like
from numfuse.frontend.control.subgraphs import Subgraph, spliced
from numfuse.frontend.trace import refuse
from numfuse.frontend.values.convert import as_shape, fit, traced
from numfuse.frontend.values.tracers import Traced, TracedArray, fresh
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.meshes import Grid
from numfuse.ops import build
from numfuse.ops.collectives import named_axes, naming
from numfuse.transforms.batched_calls import spread
from numfuse.transforms.batching import batch
from numfuse.transforms.named_batches import batch_on

AxisTree = tuple[tuple[int | None, ...], trees.Structure]  # A flattened tree, which can be hashed.


class _Mapped(NamedTuple):
    argument: int
    position: int  # Among the leaves of that argument.
    name: str
    item: Traced
    axis: int


def frozen_axes(axes: Any, name: str) -> AxisTree:
    leaves, structure = trees.flatten(axes, lambda item: item is None)
    try:
        return tuple(None if axis is None else operator.index(axis) for axis in leaves), structure
    except TypeError:
        raise type_error(f"`{name}` must hold only ints and None") from None


def axis_of_each_leaf(axes: AxisTree, tree: Any, name: str, what: str) -> list[int | None]:
    try:
        return trees.broadcast_prefix(axes[1].build(axes[0]), tree)
    except ValueError as error:
        raise value_error(f"`{name}` does not fit {what}: {error}") from None


def mapped_leaves(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], in_axes: AxisTree, by: str
) -> list[_Mapped]:
    what = f"the arguments of {function_name(function)}"
    axes = iter(axis_of_each_leaf(in_axes, tuple(args), "in_axes", what))
    names = [*(argument_name(function, at) for at in range(len(args))), *kwargs]
    found = []
    for argument, tree in enumerate([*args, *kwargs.values()]):
        leaves, structure = trees.flatten(tree)
        for at, leaf in enumerate(leaves):
            axis = next(axes, 0)  # Keyword arguments are mapped over their first axis.
            is_setting = structure.is_in_object(at) and not trees.is_array(leaf)
            if axis is None or is_setting or structure.is_static(at):
                continue
            name = structure.name(at, names[argument])
            rank = traced(leaf).ndim if trees.number_kind(leaf) else 0
            if not -rank <= axis < rank:
                raise value_error(
                    f"`{by}` cannot map axis {axis} of `{name}`, which is {describe(leaf)}",
                    "give None in `in_axes` for what is the same for every element",
                )
            found.append(_Mapped(argument, at, name, traced(leaf), axis % rank))
    return found


def _batches(mapped: Sequence[_Mapped], axis_size: int | None) -> tuple[Dim, list[Value]]:
    """The number of elements, and each leaf with that as its first size."""
    if axis_size is None and not mapped:
        raise value_error(
            "`vmap` has no array to map over", "give `in_axes` an int, or `axis_size`"
        )
    sizes = [
        (f"`{leaf.name}` along axis {leaf.axis}", leaf.item.dims[leaf.axis]) for leaf in mapped
    ]
    given = [] if axis_size is None else [("`axis_size`", as_shape(axis_size)[0])]
    owner, size = (given + sizes)[0]
    values = []
    for leaf, (name, own) in zip(mapped, sizes, strict=True):
        first, second = (text.replace("{", "{{").replace("}", "}}") for text in (owner, name))
        message = f"`vmap` got unequal sizes: {{}} for {first}, but {{}} for {second}"
        if isinstance(own, int) and isinstance(size, int) and own != size:
            raise value_error(message.format(size, own), "check `in_axes`")
        value = build.move_axis(leaf.item.value, leaf.axis, 0)
        values.append(fit(value, (size, *value.shape[1:]), message, size, own))
    return size, values


def vectorised(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    in_axes: AxisTree,
    out_axes: AxisTree,
    axis_size: int | None,
    axis_name: Hashable,
) -> Any:
    args = [settled(item, "an argument of `vmap`") for item in args]
    mapped = mapped_leaves(function, args, kwargs, in_axes, "vmap")
    size, batches = _batches(mapped, axis_size)
    subgraph, what = Subgraph(), f"{function_name(function)}, which `vmap` maps,"
    substitutes, names, mesh = Substitutes(subgraph), [] if axis_name is None else [axis_name], None
    if names and isinstance(size, int) and size:
        mesh = Grid({f"<vmap {len(named_axes.get())}>": size})  # Unlike any enclosing one.
    outputs: Numbers
    written: list[tuple[TracedArray, Value]]

    def element() -> tuple[list[Value], None]:
        nonlocal outputs, written
        parameters = [
            subgraph.parameter(value, value.type.with_shape(value.shape[1:])) for value in batches
        ]
        replacements: list[dict[int, Traced]] = [{} for _ in (*args, *kwargs)]
        slices = ties.once(
            ties.among([leaf.item for leaf in mapped], [(x.argument, x.axis) for x in mapped]),
            lambda at: substitutes.leaf(mapped[at].item, parameters[at], mapped[at].axis),
        )
        for leaf, own in zip(mapped, slices, strict=True):
            replacements[leaf.argument][leaf.position] = own
        with naming(mesh, names):
            result = substitutes.call(function, args, kwargs, replacements)
        outputs = Numbers(settled(result, "the result"), static=True)
        written = substitutes.written()
        for container, _ in substitutes.changed_containers():
            raise refuse(f"{what} changes a {type(container).__name__}", "return the new value")
        outputs.require_no_objects(what, subgraph)
        return [*outputs.contents, *(value for _, value in written)], None

    subgraph.capture(element)
    subgraph.require_no_changes(what)
    substitutes.verify()
    flags = [at < len(batches) for at in range(len(subgraph.operands))]
    with spliced():
        given = subgraph.region, subgraph.operands, flags
        results, flags = batch_on(mesh, *given) if mesh else batch(*given, size, each=True)
    count = len(outputs.items)
    for (array, _), value, flag in zip(written, results[count:], flags[count:], strict=True):
        axis = next(leaf.axis for leaf in mapped if leaf.item is array)
        value = build.move_axis(spread(value, flag, size), 0, axis)
        array.write(fit(value, array.dims, "`vmap` got unequal sizes"))
    axes = axis_of_each_leaf(out_axes, outputs.tree, "out_axes", "the result")
    found = zip(outputs.positions, results, flags, strict=False)
    stacks = [_stacked(outputs, at, value, flag, size, axes[at]) for at, value, flag in found]
    return outputs.build_result(stacks, keys=[axes[at] for at in outputs.positions])


def _stacked(
    outputs: Numbers, position: int, value: Value, is_batched: bool, size: Dim, axis: int | None
) -> Any:
    structure, leaf = outputs.structure, outputs.leaves[position]
    name = structure.name(position, "result")
    if not is_batched and (axis is None or structure.is_setting(position, leaf)):
        return like(leaf, value) if isinstance(leaf, Traced | np.ndarray) else leaf
    if axis is None:
        raise value_error(f"`out_axes` is None for `{name}`, which differs between elements")
    if structure.is_static(position):
        raise value_error(f"`{name}` is a static field, but differs between elements")
    value = spread(value, is_batched, size)
    if not -value.ndim <= axis < value.ndim:
        raise value_error(f"`out_axes` has {axis} for `{name}`, which has {value.ndim} axes")
    return fresh(build.move_axis(value, 0, axis % value.ndim))


def vmap(
    fun: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable = None,
    axis_size: int | None = None,
) -> Callable[..., Any]:
    """A function that applies `fun` to each slice of its arguments, and stacks the results.

    `in_axes` gives the axis to map: one for all arguments, or a tuple with one for each, nested as
    far as needed. None is for what all elements share. `out_axes` likewise places the new axis.
    Collectives such as `psum` work across the elements if they name `axis_name`.
    """
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    size = None if axis_size is None else operator.index(axis_size)
    axes = frozen_axes(in_axes, "in_axes"), frozen_axes(out_axes, "out_axes")
    return transformed(vectorised, fun, *axes, size, axis_name, keeps_axes=False)
