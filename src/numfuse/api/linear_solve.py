"""`custom_linear_solve`: the user's own solver, differentiated at its solution."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numfuse.api.leaves import Numbers, describe, function_name, settled, type_error
from numfuse.frontend.containers.substitutes import like
from numfuse.frontend.control.solves import Map, Solver, solved
from numfuse.frontend.trace import active, current
from numfuse.ir.graph import Value
from numfuse.ops.slopes import order

_Function = Callable[..., Any]


def custom_linear_solve(
    matvec: _Function,
    b: Any,
    solve: _Function,
    transpose_solve: _Function | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> Any:
    """`solve(matvec, b)`, which must be the `x` for which the linear `matvec(x)` is `b`.

    It is differentiated for `b` and for what `matvec` closes over, by more solves. Reverse mode
    needs `transpose_solve(vecmat, b)`, unless the matrix is `symmetric`. With `has_aux`, each
    solver returns `(x, aux)`, and so does this. `aux` has no derivative.
    """
    if not (trace := active()):
        return solve(matvec, b)
    if order.get() is None:
        return trace.call(solve, matvec, b)
    sides = Numbers(settled(b, "`b`"))
    if odd := [item for item in sides.items if item.dtype.kind in "biu"]:
        raise type_error(f"`b` holds {describe(odd[0])}", "convert it to floating point")
    extras: list[Numbers] = []

    def tree(values: Sequence[Value]) -> Any:
        return sides.build(list(map(like, sides.items, values)))

    def product(*x: Value) -> list[Value]:
        return sides.matching(current().call(matvec, tree(x)), "matvec(x)")

    def solver(function: _Function) -> Solver:
        def run(apply: Map, *side: Value) -> list[Value]:
            def given(x: Any) -> Any:
                return tree(apply(*sides.matching(x, "x")))

            found = current().call(function, matvec if apply is product else given, tree(side))
            found, aux = _pair(function, settled(found, "the result")) if has_aux else (found, ())
            extras.append(Numbers(aux, only_traced=True))
            return [*sides.matching(found, "the solution"), *extras[-1].contents]

        return run

    first, transposing = solver(solve), transpose_solve and solver(transpose_solve)
    values = solved(product, sides.contents, first, first, transposing, bool(symmetric))
    x, aux, count = tree(values[: len(sides.items)]), extras[0], len(sides.items)
    return (x, aux.build(list(map(like, aux.items, values[count:])))) if has_aux else x


def _pair(function: Any, result: Any) -> Any:
    if not isinstance(result, tuple | list) or len(result) != 2:
        name = function_name(function)
        raise type_error(f"with `has_aux=True`, {name} must return a pair, not {describe(result)}")
    return result
