"""`shard_map` and `pmap`: a function that each rank runs on its own block."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numfuse.api.decorator import jit
from numfuse.api.leaves import Numbers, describe, function_name, settled, value_error
from numfuse.api.meshes import Mesh, Specs, checked, for_each_leaf, frozen, require_fit, use
from numfuse.api.shardings import argument_leaves
from numfuse.api.transformed import transformed
from numfuse.api.vmap import AxisTree, axis_of_each_leaf, frozen_axes, mapped_leaves, vectorised
from numfuse.frontend.containers import ties, trees
from numfuse.frontend.containers.substitutes import Substitutes, like
from numfuse.frontend.control.subgraphs import Subgraph, spliced
from numfuse.frontend.trace import refuse
from numfuse.frontend.values.convert import traced
from numfuse.frontend.values.tracers import Traced, TracedArray, fresh
from numfuse.ir import meshes
from numfuse.ir.graph import Value
from numfuse.ir.meshes import Axes, Grid, P
from numfuse.ir.rewrite import Cloner
from numfuse.ops import build, collectives
from numfuse.ops.collectives import Enter, Leave
from numfuse.ops.tools import is_inexact, row

_PMAP_AXIS = "pmap"
_MOST_THREADS = 256


@dataclass(frozen=True)
class _Blocks:
    """How one array is cut: by `spec`, after which the axis `dropped`, of size 1, is left out."""

    mesh: Grid
    spec: tuple[Axes, ...]
    dropped: int | None = None

    def enter(self, whole: Value) -> Value:
        block = Enter(self.mesh, self.spec)(whole)
        return block if self.dropped is None else row(build.move_axis(block, self.dropped, 0), 0)

    def exit(self, block: Value, name: str) -> Value:
        if self.dropped is not None:
            block = build.move_axis(build.broadcast(block, (1, *block.shape)), 0, self.dropped)
        return Leave(self.mesh, self.spec, name)(block)


def _mapped(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    inside: collectives.Mapping,
    names: Sequence[Hashable],
    cuts: Sequence[_Blocks | None],
    cuts_of_result: Callable[[Numbers], Sequence[_Blocks]],
) -> Any:
    """`cuts` has an entry for each leaf of the arguments, which is None if ranks share it."""
    if collectives.mapping.get():
        raise refuse("a mesh cannot be used by each rank of one", "use one mesh with all the axes")
    use(inside.mesh)
    subgraph, what = Subgraph(), f"{function_name(function)}, which each rank runs,"
    substitutes, given, remaining = Substitutes(subgraph), [*args, *kwargs.values()], iter(cuts)
    entering = [
        (argument, at, traced(leaf), cut, cut.enter(traced(leaf).value))
        for argument, tree in enumerate(given)
        for at, leaf in enumerate(trees.flatten(tree)[0])
        if (cut := next(remaining))
    ]
    outputs: Numbers
    written: list[tuple[TracedArray, Value]]

    def body() -> tuple[list[Value], None]:
        nonlocal outputs, written
        parameters = [subgraph.parameter(block) for *_, block in entering]
        replacements: list[dict[int, Traced]] = [{} for _ in given]
        items = [item for _, _, item, _, _ in entering]
        keys = [(argument, cut) for argument, _, _, cut, _ in entering]
        blocks = ties.once(
            ties.among(items, keys),
            lambda at: substitutes.leaf(items[at], parameters[at], keys[at][1].dropped),
        )
        for (argument, at, *_), block in zip(entering, blocks, strict=True):
            replacements[argument][at] = block
        token = collectives.mapping.set(inside)
        try:
            with collectives.naming(inside.mesh, names):
                result = substitutes.call(function, args, kwargs, replacements)
        finally:
            collectives.mapping.reset(token)
        outputs = Numbers(settled(result, "the result"))
        written = substitutes.written()
        for container, _ in substitutes.changed_containers():
            raise refuse(f"{what} changes a {type(container).__name__}", "return the new value")
        outputs.require_no_objects(what, subgraph)
        return [*outputs.contents, *(value for _, value in written)], None

    subgraph.capture(body)
    subgraph.require_no_changes(what)
    substitutes.verify()
    with spliced():
        # What the ranks share enters too, so that the shares of its cotangent are added up.
        cloner = Cloner()
        for value in subgraph.region.free_values():
            cloner.copies[value] = _shared(inside.mesh, value)
        operands = subgraph.operands
        shared = [_shared(inside.mesh, value) for value in operands[len(entering) :]]
        results = cloner.inline(subgraph.region, [*operands[: len(entering)], *shared])
    for (array, _), value in zip(written, results[len(outputs.items) :], strict=False):
        cut = next(cut for _, _, item, cut, _ in entering if item is array)
        array.write(cut.exit(value, "an argument that is written"))
    leaves, leaving = [], cuts_of_result(outputs)
    for at, value, cut in zip(outputs.positions, results, leaving, strict=False):
        name = f"`{outputs.structure.name(at, 'result')}`" if inside.tracks_variation else ""
        whole = cut.exit(value, name)
        leaves.append(like(outputs.leaves[at], whole) if cut.dropped is None else fresh(whole))
    return outputs.build_result(leaves, keys=leaving)


def _shared(mesh: Grid, value: Value) -> Value:
    is_constant = build.known(value) is not None or not is_inexact(value)
    return value if is_constant else Enter(mesh, ((),) * value.ndim)(value)


def _blocks(mesh: Grid, spec: P, item: Any, name: str, must_divide: bool) -> _Blocks:
    shape = traced(item).dims
    require_fit(spec, mesh, len(shape), name)
    axes = meshes.spread(spec, len(shape))
    for axis, (size, names) in enumerate(zip(shape, axes, strict=True)):
        count = meshes.count(mesh, names)
        if names and not isinstance(size, int):
            raise value_error(f"{spec} splits axis {axis} of `{name}`, whose size is not static")
        if must_divide and names and size % count:
            raise value_error(
                f"{spec} splits axis {axis} of `{name}`, of size {size}, over "
                f"{', '.join(map(repr, names))}, whose {count} ranks do not divide it",
                "pad the array, or use `jit` with `in_shardings`, which takes any size",
            )
    return _Blocks(mesh, axes)


def _shard_map(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    mesh: Grid,
    in_specs: Specs,
    out_specs: Specs,
    check_vma: bool,
) -> Any:
    args = [settled(item, "an argument of `shard_map`") for item in args]
    cuts: list[_Blocks | None] = []
    for name, item, spec in argument_leaves(function, args, in_specs.tree(), "in_specs"):
        is_cut = spec is not None and trees.number_kind(item)
        # A number stays as it is, and so can still give a shape or a count.
        cut = _blocks(mesh, spec, item, name, True) if is_cut and spec is not None else None
        cuts.append(cut if cut and cut.spec else None)
    cuts += [None] * len(trees.flatten([*kwargs.values()])[0])

    def cuts_of_result(outputs: Numbers) -> list[_Blocks]:
        own = for_each_leaf(out_specs.tree(), outputs.tree, "out_specs", "the result")
        return [
            _blocks(mesh, own[at] or P(), item, outputs.structure.name(at, "result"), False)
            for at, item in zip(outputs.positions, outputs.items, strict=True)
        ]

    inside = collectives.Mapping(mesh, check_vma)
    return _mapped(function, args, kwargs, inside, mesh.axis_names, cuts, cuts_of_result)


def shard_map(
    f: Callable[..., Any] | None = None,
    /,
    *,
    mesh: Mesh,
    in_specs: Any,
    out_specs: Any,
    check_vma: bool = True,
) -> Any:
    """A function that runs `f` on each rank's blocks of its arguments, and joins the results.

    `in_specs` has a `P` for all arguments, or a tuple with one for each, nested as far as needed.
    `out_specs` is likewise. A result must be the same along the mesh axes that its spec leaves out.
    Without `check_vma`, the first rank's is taken, and `grad` inside `f` sums nothing by itself.
    """
    specs = frozen(in_specs, "in_specs"), frozen(out_specs, "out_specs")
    settings = checked(mesh, "`shard_map`"), *specs, bool(check_vma)

    def mapped(function: Any) -> Callable[..., Any]:
        return transformed(_shard_map, function, *settings, keeps_axes=False)

    return mapped if f is None else mapped(f)


def _pmap(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    axis_name: Hashable,
    in_axes: AxisTree,
    out_axes: AxisTree,
    static: tuple[int, ...],
    mesh: Grid | None,
    axis_size: int | None,
) -> Any:
    args = [settled(item, "an argument of `pmap`") for item in args]
    axes = in_axes[1].build(in_axes[0])
    each = axes if isinstance(axes, tuple) else (axes,) * len(args)
    own = tuple(None if at in static else axis for at, axis in enumerate(each))
    in_axes = frozen_axes(own, "in_axes")
    if collectives.mapping.get() and not mesh:  # Each rank does its share by itself.
        return vectorised(function, args, kwargs, in_axes, out_axes, axis_size, axis_name)
    mapped = mapped_leaves(function, args, kwargs, in_axes, "pmap")
    sizes = [(f"axis {leaf.axis} of `{leaf.name}`", leaf.item.dims[leaf.axis]) for leaf in mapped]
    sizes[:0] = [("`axis_size`", axis_size)] if axis_size is not None else []
    sizes[:0] = [("`devices`", mesh.size)] if mesh else []
    if not sizes:
        raise value_error("`pmap` has no array to map over", "give `in_axes` an int")
    owner, size = sizes[0]
    for name, other in sizes:
        if other != size:
            raise value_error(
                f"`pmap` got unequal sizes: {size} for {owner}, but {other} for {name}"
            )
    if not isinstance(size, int) or not (mesh or 0 < size <= _MOST_THREADS):
        raise value_error(
            f"`pmap` runs a thread for each element of {owner}, so that needs a static size from 1 "
            f"to {_MOST_THREADS}",
            "use `vmap`",
        )
    grid = mesh or Mesh({_PMAP_AXIS: size})

    def along(axis: int | None, ndim: int) -> _Blocks:
        return _Blocks(
            grid, tuple(grid.axis_names if at == axis else () for at in range(ndim)), axis
        )

    by_place = {(leaf.argument, leaf.position): along(leaf.axis, leaf.item.ndim) for leaf in mapped}
    cuts = [
        by_place.get((argument, at))
        for argument, tree in enumerate([*args, *kwargs.values()])
        for at in range(len(trees.flatten(tree)[0]))
    ]

    def cuts_of_result(outputs: Numbers) -> list[_Blocks]:
        wanted, found = axis_of_each_leaf(out_axes, outputs.tree, "out_axes", "the result"), []
        for at, item in zip(outputs.positions, outputs.items, strict=True):
            axis, ndim = wanted[at], item.ndim + 1
            if axis is not None and not -ndim <= axis < ndim:
                name = outputs.structure.name(at, "result")
                raise value_error(f"`out_axes` has {axis} for `{name}`, which is {describe(item)}")
            found.append(along(None, item.ndim) if axis is None else along(axis % ndim, ndim))
        return found

    inside = collectives.Mapping(grid, False)
    return _mapped(function, args, kwargs, inside, [axis_name], cuts, cuts_of_result)


def pmap(
    fun: Callable[..., Any],
    axis_name: Hashable = None,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    static_broadcasted_argnums: int | Sequence[int] = (),
    devices: Mesh | None = None,
    backend: Any = None,
    axis_size: int | None = None,
) -> Callable[..., Any]:
    """As `vmap`, but each slice goes to a rank of its own, and collectives can name `axis_name`.

    The ranks are threads, unless `devices` is a mesh with one axis. An inner `pmap` is a `vmap`.
    """
    if devices is not None and len(checked(devices, "`pmap`").shape) != 1:
        raise ValueError(f"`pmap` needs a mesh with one axis, not {devices}: use `shard_map`")
    given = static_broadcasted_argnums
    static = tuple(map(operator.index, given if isinstance(given, Sequence) else [given]))
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    axes = frozen_axes(in_axes, "in_axes"), frozen_axes(out_axes, "out_axes")
    size = None if axis_size is None else operator.index(axis_size)
    mapped = transformed(_pmap, fun, axis_name, *axes, static, devices, size, keeps_axes=False)
    return mapped if backend is None else jit(mapped, backend=backend)
