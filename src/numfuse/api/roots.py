"""`custom_root`: the user's own solver of equations, differentiated at its solution."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numfuse.api.leaves import Numbers, describe, function_name, settled, type_error
from numfuse.api.markers import stop_gradient
from numfuse.frontend.containers.substitutes import like
from numfuse.frontend.control.callees import model
from numfuse.frontend.control.subgraphs import spliced
from numfuse.frontend.trace import active, current
from numfuse.ir.graph import Value
from numfuse.ops.slopes import order
from numfuse.transforms import implicit


def custom_root(
    f: Callable[..., Any],
    initial_guess: Any,
    solve: Callable[..., Any],
    tangent_solve: Callable[..., Any],
    has_aux: bool = False,
) -> Any:
    """`solve(f, initial_guess)`, which must be an `x` for which `f(x)` is zero.

    It is differentiated for what `f` closes over. `tangent_solve(g, y)` must give the `x` for which
    `g(x)` is `y`, where `g` is `f` made linear at the root. With `has_aux`, `solve` returns
    `(x, aux)`, and so does this. `aux` has no derivative.
    """
    if not (trace := active()):
        return solve(f, initial_guess)
    found = trace.call(solve, f, initial_guess)
    if not order.get():
        return found
    found = stop_gradient(settled(found, "the result"))
    if has_aux and (not isinstance(found, tuple | list) or len(found) != 2):
        name = function_name(solve)
        raise type_error(f"with `has_aux=True`, {name} must return a pair, not {describe(found)}")
    root = Numbers(found[0] if has_aux else found)
    if odd := [item for item in root.items if item.dtype.kind in "biu"]:
        raise type_error(f"the root holds {describe(odd[0])}", "convert it to floating point")

    def tree(values: Sequence[Value]) -> Any:
        return root.build(list(map(like, root.items, values)))

    def linear(x: Any) -> Any:
        tangents = root.matching(x, "x")
        with spliced():
            slopes = implicit.pushed(residual, root.contents, tangents)
        return tree(slopes)

    def inverse(*y: Value) -> list[Value]:
        return root.matching(current().call(tangent_solve, linear, tree(y)), "tangent_solve(g, y)")

    residual = model(lambda *x: root.matching(trace.call(f, tree(x)), "f(x)"), root.contents)
    inverted = model(inverse, root.contents)
    with spliced():
        moving = implicit.with_chord_steps(
            residual, root.contents, implicit.constant_linear_map(inverted)
        )
    return (tree(moving), found[1]) if has_aux else tree(moving)
