"""The usual optimisers. Each learning rate is a number or a schedule.

Complex parameters need `conjugate`: True for gradients as `grad` returns them, and False for
gradients that the caller has conjugated.
"""

from __future__ import annotations

from typing import Any

from numfuse.optim._schedules import Schedule
from numfuse.optim._transformations import (
    GradientTransformation,
    add_decayed_weights,
    chain,
    scale_by_adam,
    scale_by_learning_rate,
    trace,
)


def sgd(
    learning_rate: float | Schedule,
    momentum: float | None = None,
    nesterov: bool = False,
    *,
    conjugate: bool | None = None,
) -> GradientTransformation:
    """Gradient descent, with optional momentum."""
    if momentum is not None:
        return chain(
            trace(momentum, nesterov), scale_by_learning_rate(learning_rate, conjugate=conjugate)
        )
    if nesterov:
        raise ValueError("`nesterov` needs a `momentum`")
    return chain(scale_by_learning_rate(learning_rate, conjugate=conjugate))


def adam(
    learning_rate: float | Schedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    *,
    conjugate: bool | None = None,
) -> GradientTransformation:
    """Adam."""
    return chain(
        scale_by_adam(b1, b2, eps, eps_root),
        scale_by_learning_rate(learning_rate, conjugate=conjugate),
    )


def adamw(
    learning_rate: float | Schedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    *,
    weight_decay: float = 1e-4,
    mask: Any = None,
    conjugate: bool | None = None,
) -> GradientTransformation:
    """Adam with decoupled weight decay. Its `update` needs the parameters."""
    return chain(
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask, conjugate=conjugate),
        scale_by_learning_rate(learning_rate, conjugate=conjugate),
    )
