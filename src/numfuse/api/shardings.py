"""`with_sharding_constraint`, and the constraints that `jit` puts round a function."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from numfuse.api.leaves import argument_name, function_name, settled
from numfuse.api.meshes import Specs, checked, for_each_leaf, frozen, require_fit, use
from numfuse.api.transformed import _step, innermost
from numfuse.backends.mesh.arrays import ShardedArray
from numfuse.dispatch.options import positional_names
from numfuse.frontend.boundary.session import session
from numfuse.frontend.boundary.signature import Wrapper
from numfuse.frontend.containers import ties, trees
from numfuse.frontend.containers.substitutes import like
from numfuse.frontend.trace import active, current, refuse
from numfuse.frontend.values.convert import traced
from numfuse.frontend.values.storage import Cell
from numfuse.frontend.values.tracers import TracedArray
from numfuse.ir import meshes
from numfuse.ir.graph import Value
from numfuse.ir.meshes import Grid, P
from numfuse.ops.collectives import Constrain, mapping


class Leaf(NamedTuple):
    name: str
    item: Any
    spec: P | None


def argument_leaves(function: Any, args: Sequence[Any], specs: Any, name: str) -> Iterator[Leaf]:
    """A tuple or list of specs has an entry for each argument. Any other tree is for all."""
    entries = specs if isinstance(specs, tuple | list) else [specs] * len(args)
    what = f"the arguments of {function_name(function)}"
    own = iter(for_each_leaf(tuple(entries), tuple(args), name, what))
    for position, tree in enumerate(args):
        leaves, structure = trees.flatten(tree)
        for at, leaf in enumerate(leaves):
            spec = next(own)
            is_setting = structure.is_in_object(at) and not trees.is_array(leaf)
            root = argument_name(function, position)
            yield Leaf(structure.name(at, root), leaf, None if is_setting else spec)


def _constrained(tree: Any, specs: Any, mesh: Grid, name: str, root: str) -> Any:
    tree = settled(tree, f"`{root}`")
    leaves, structure = trees.flatten(tree)
    own = for_each_leaf(specs, tree, name, f"`{root}`")
    tied = ties.among(leaves, own)
    for at, (leaf, spec) in enumerate(zip(leaves, own, strict=True)):
        if spec is not None and trees.number_kind(leaf) and not structure.is_setting(at, leaf):
            value = traced(leaf).value
            require_fit(spec, mesh, value.ndim, structure.name(at, root))
            if value.ndim:
                leaves[at] = like(leaf, Constrain(mesh, meshes.spread(spec, value.ndim))(value))
    return structure.build(ties.retied(tied, leaves))


def with_sharding_constraint(x: Any, shardings: Any, *, mesh: Grid | None = None) -> Any:
    """A copy of an array, or of a tree of them, that is split as the `P`s in `shardings` say.

    The mesh is by default that of the enclosing `jit`, or of its arguments. With none, nothing is
    split.
    """
    if trace := active():
        if mapping.get():
            raise refuse("each rank has its own arrays here, so none can be split", "remove this")
        if mesh := mesh or trace.mesh or _mesh_of_inputs():
            use(checked(mesh, "`with_sharding_constraint`"))
            return _constrained(x, shardings, mesh, "shardings", "x")
    leaves, structure = trees.flatten(x)
    copies = ties.mapped(lambda leaf: leaf.copy("K") if trees.is_array(leaf) else leaf, leaves)
    return structure.build(copies)


def _bound(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], specs: Any
) -> tuple[list[Any], Any]:
    """The arguments by position, however they were passed, and specs for just those."""
    later = positional_names(innermost(function))[0][len(args) :]
    given = [*args, *map(kwargs.get, later)]
    if not isinstance(specs, tuple | list):
        return given, specs
    entries = [*specs, *[None] * (len(given) - len(specs))] if len(specs) >= len(args) else specs
    pairs = itertools.zip_longest(given[: len(entries)], entries)
    return given, [None if item is None else entry for item, entry in pairs]


def _mesh_of_inputs() -> Grid | None:
    items = session().inputs.flat.items
    return next((item.mesh for item in items if isinstance(item, ShardedArray)), None)


def _partitioned(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    mesh: Grid,
    in_specs: Specs,
    out_specs: Specs,
) -> Any:
    if mapping.get():
        raise refuse("a function with a mesh is called by each rank of one", "compile it with none")
    use(mesh)
    marked: dict[Cell, tuple[Value, Value]] = {}
    given, entries = _bound(function, args, kwargs, in_specs.tree())
    for name, item, spec in argument_leaves(function, given, entries, "in_shardings"):
        if spec is None or not trees.number_kind(item):
            continue
        require_fit(spec, mesh, traced(item).ndim, name)
        # The array itself is marked, not a copy, so that writes to it reach the caller.
        is_array = isinstance(item, TracedArray) and item.ndim
        if is_array and item.is_whole(item.order) and item.cell not in marked:
            axes, before = meshes.spread(spec, item.ndim), item.cell.value
            current().touch(item.cell)
            item.cell.value = Constrain(mesh, tuple(axes[at] for at in item.order))(before)
            marked[item.cell] = before, item.cell.value
    try:
        result = current().call(function, *args, **kwargs)
        if any(spec is not None for spec in out_specs.leaves):
            result = _constrained(result, out_specs.tree(), mesh, "out_shardings", "result")
        return result
    finally:
        for cell, (before, mark) in marked.items():
            if cell.value is mark:
                cell.value = before


class _Sharded(Wrapper):
    """It is called only where `jit` is disabled, and then runs the plain function."""

    _has_plain_form = False

    def __init__(self, function: Any, mesh: Any, in_specs: Any, out_specs: Any) -> None:
        self._given = function, checked(mesh, "`jit` with shardings"), in_specs, out_specs
        specs = frozen(in_specs, "in_shardings"), frozen(out_specs, "out_shardings")
        self._function = functools.partial(_step(_partitioned, (mesh, *specs), True), function)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._given[0](*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return with_shardings, self._given


def with_shardings(function: Any, mesh: Any, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    return _Sharded(function, mesh, in_specs, out_specs)
