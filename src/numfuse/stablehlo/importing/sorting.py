"""Rules for `sort` and `top_k`. A comparator is read as a list of keys where it can be."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, INDEX, arithmetic_dtype, kind_of
from numfuse.ops import build
from numfuse.ops.reductions import ArgSort
from numfuse.stablehlo.importing.elementwise import total_order
from numfuse.stablehlo.importing.sizes import agreeing, require, sizes_of
from numfuse.stablehlo.importing.terms import Term, evaluated, terms_of
from numfuse.stablehlo.importing.translation import Body, OpContext, mapped, rule

# A term in the first element's parameters, whether it falls, and whether its order is total.
_Key = tuple[Term, bool, bool]


def _key(term: Term) -> _Key | None:
    """A strict comparison of one function of each element. The first has the even parameters."""
    if term.name not in ("LT", "GT"):
        return None
    for is_swapped, (own, other) in enumerate([term.operands, term.operands[::-1]]):
        used = own.parameters()
        partners: dict[Hashable, int] = {
            at: at + 1 for at in used if isinstance(at, int) and at % 2 == 0
        }
        if len(partners) == len(used) and own.renamed(partners) == other:
            return own, (term.name == "GT") != is_swapped, term.is_total_order
    return None


def _keys(term: Term) -> list[_Key] | None:
    """The keys of `a < b or (a == b and ...)`, the most significant first."""
    match term:
        case Term("or", (decides, Term("and", (Term("EQ", pair) as ties, rest)))):
            first, others = _key(decides), _keys(rest)
            is_same = set(pair) == set(decides.operands)
            if first and others and is_same and ties.is_total_order == decides.is_total_order:
                return [first, *others]
    return [only] if (only := _key(term)) else None


def _sortable(key: Value, falls: bool, is_total: bool) -> Value:
    key = total_order(key) if is_total else key
    if key.dtype == BOOL or kind_of(key.dtype) != key.dtype.kind:
        key = build.cast(key, INDEX if key.dtype == BOOL else arithmetic_dtype(key.dtype))
    return build.apply("negative" if key.dtype.kind in "fc" else "invert", key) if falls else key


def _values(key: Term, body: Body, arrays: Sequence[Value]) -> Value:
    doubled = [array for array in arrays for _ in range(2)]
    return mapped(lambda *scalars: [evaluated(key, body, scalars)], doubled)[0]


def _order(body: Body, arrays: Sequence[Value]) -> Value:
    """The stable order along the last axis."""
    if not (keys := _keys(terms_of(body.block)[0])):
        return ArgSort()(_ranks(body, arrays))
    order = None
    for term, falls, is_total in reversed(keys):
        key = _sortable(_values(term, body, arrays), falls, is_total)
        order = (
            build.reordered(order, ArgSort()(build.reordered(key, order)))
            if order
            else ArgSort()(key)
        )
    assert order
    return order


def _ranks(body: Body, arrays: Sequence[Value]) -> Value:
    """How many elements come before each, from comparing every pair."""
    last, shape = arrays[0].ndim - 1, (*arrays[0].shape, arrays[0].shape[-1])

    def precedes(first: int, second: int) -> Value:
        spread = (
            build.broadcast(array, shape, [*range(last), axis])
            for array in arrays
            for axis in (first, second)
        )
        return body.mapped(*spread)[0]

    own, other = build.iota(shape, last), build.iota(shape, last + 1)
    stays = build.apply("invert", precedes(last, last + 1))
    overtakes = build.all_of(build.apply("greater", other, own), precedes(last + 1, last))
    before = build.select(build.apply("less", other, own), stays, overtakes)
    return build.reduce("add", build.cast(before, INDEX), [last + 1])


def _sorted(body: Body, operands: Sequence[Value], axis: int, count: Dim | None) -> list[Value]:
    last = operands[0].ndim - 1
    axis %= last + 1
    arrays = [build.move_axis(array, axis, last) for array in agreeing(*operands)]
    order = _order(body, arrays)
    order = order if count is None else _first(order, count)
    return [build.move_axis(build.reordered(array, order), last, axis) for array in arrays]


def _first(order: Value, count: Dim) -> Value:
    require(
        build.all_of(*map(build.at_most, (0, count), (count, order.shape[-1]))),
        count,
        order.shape[-1],
    )
    return build.slice_axis(order, order.ndim - 1, 0, count)


@rule("sort")
def _sort(site: OpContext, *operands: Value) -> list[Value]:
    return _sorted(site.bodies[0], operands, site.get("dimension", -1), None)


@rule("@ApproxTopK")
def _approximate_top_k(site: OpContext, *operands: Value) -> list[Value]:
    """The exact answer is a valid approximation."""
    axis = site["reduction_dim"]
    count = site.operation.types[0].shape[axis] or site["top_k"]
    return _sorted(site.bodies[0], operands[: len(operands) // 2], axis, count)


@rule("chlo.top_k", "@mhlo.topk", "@stablehlo.dynamic_top_k")
def _top_k(site: OpContext, rows: Value, *given: Value) -> list[Value]:
    count = sizes_of(build.reshape(given[0], (1,)))[0] if given else site["k"]
    order = _first(ArgSort()(_sortable(rows, site.get("largest", True), is_total=True)), count)
    return [build.reordered(rows, order), build.cast(order, site.operation.types[1].dtype)]
