"""What the polyfills ask of capture itself. In plain Python these do as little as they can."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from numfuse.frontend.boundary.session import session
from numfuse.frontend.containers.substitutes import like
from numfuse.frontend.control.callees import model
from numfuse.frontend.control.subgraphs import spliced
from numfuse.frontend.trace import active, current, refuse
from numfuse.frontend.values.convert import fit, traced, truth, value_of
from numfuse.frontend.values.mixed import promoted
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import Traced
from numfuse.ir.graph import Region, Value
from numfuse.ops import build
from numfuse.ops.slopes import order
from numfuse.transforms import implicit

_OUTSIDE = "call it outside the transform, or without `strict=True`"


def is_differentiated() -> bool:
    return bool(active() and order.get())


def constant(item: Any) -> Any:
    """As `stop_gradient`, for one array or number."""
    item = promoted(item)
    is_moving = isinstance(item, Traced) and order.get()
    return like(item, implicit.frozen(item.value)) if is_moving else item


def held_at_zero(item: Any, condition: Any) -> Any:
    """Zeros if the condition holds, with the derivative of `item` all the same."""
    value = item.value
    chosen = build.select(build.broadcast(truth(condition), value.shape), 0, value)
    return like(item, implicit.moving_as(chosen, value))


def leave_to_scipy_if(condition: Any, what: str) -> None:
    """A refusal in the runs that meet it. Under `jit`, Python then makes the call."""
    if active():
        refuse_if(truth(condition), f"only SciPy can handle {what}", _OUTSIDE)


def warn(message: Any, category: type[Warning], what: str) -> None:
    if active() and (session().decisions.strict or session().inputs.is_export):
        leave_to_scipy_if(True, f"the warning of {what}")
    elif active():
        current().call(warnings.warn, message, category)


def root_of(function: Callable[[Any], Any], x: Any) -> Any:
    """`x`, with the derivatives of a root of an elementwise function."""
    if not is_differentiated():
        return x
    if not isinstance(x := promoted(x), Traced | float):
        raise refuse("a root changes its dtype as it is found", "start from that dtype")
    x = traced(x)

    def residual(point: Value) -> list[Value]:
        found = value_of(promoted(current().call(function, like(x, point))), x.dtype)
        if x.value.type.size == 1 == found.type.size:
            return [build.reshape(found, x.dims)]
        return [fit(found, x.dims, "the function's result must have the shape of its argument")]

    region = model(residual, [x.value])
    with spliced():
        if x.value.type.size != 1:
            _require_elementwise(region, implicit.frozen(x.value))
        root = implicit.root_of_each(region, x.value)
    return like(x, root)


def _require_elementwise(residual: Region, x: Value) -> None:
    """If it is, weights on the direction of a derivative come out as the same weights."""
    count = build.cast(build.reshape(build.iota((x.type.size,), 0), x.shape), x.dtype)
    weights = build.add(build.apply("sin", count), 2)
    (slopes,) = implicit.pushed(residual, [x], [build.full(x.shape, 1, x.dtype)])
    (weighted,) = implicit.pushed(residual, [x], [weights])
    gap = build.apply("absolute", build.subtract(weighted, build.multiply(slopes, weights)))
    allowed = build.multiply(build.apply("absolute", weighted), 1e-5)
    refuse_if(
        build.reduce("bitwise_or", build.apply("greater", gap, allowed)),
        "`newton` is differentiated for equations that are not independent",
        "solve a system with `scipy.optimize.root`",
    )
