"""`stop_gradient` and `checkpoint`, which change derivatives and nothing else."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from numfuse.api.transformed import transformed
from numfuse.frontend.containers import ties, trees
from numfuse.frontend.containers.substitutes import like
from numfuse.frontend.control.regions import for_each_option
from numfuse.frontend.control.subgraphs import Subgraph, spliced
from numfuse.frontend.trace import current
from numfuse.frontend.values.tracers import Choice, Traced, TracedArray
from numfuse.ir.types import kind_of
from numfuse.ops.control import calls
from numfuse.ops.elementwise.markers import StopGradient
from numfuse.ops.slopes import order


def _stopped(leaf: Any) -> Any:
    if isinstance(leaf, Choice):
        return for_each_option(leaf, stop_gradient)
    if isinstance(leaf, Traced) and kind_of(leaf.dtype) in "fc":
        return like(leaf, StopGradient()(leaf.value))
    return leaf.copy(order="K") if isinstance(leaf, np.ndarray | TracedArray) else leaf


def stop_gradient(x: Any) -> Any:
    """A copy of an array, a number or a tree of them, which derivatives treat as a constant."""
    leaves, structure = trees.flatten(x)
    return structure.build(ties.mapped(_stopped, leaves))


def _checkpointed(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if order.get() is None:
        return current().call(function, *args, **kwargs)
    subgraph = Subgraph()
    subgraph.capture(lambda: ([], current().call(function, *args, **kwargs)))
    with spliced():
        results = calls.checkpoint(subgraph.region, [])
    return subgraph.finish(results)


def checkpoint(
    fun: Callable[..., Any],
    *,
    prevent_cse: bool = True,
    policy: Callable[..., bool] | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Callable[..., Any]:
    """`fun`, whose intermediate values the backward pass computes again rather than stores.

    The keyword arguments are JAX's, and have no effect.
    """
    return transformed(_checkpointed, fun)
