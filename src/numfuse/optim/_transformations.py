"""The steps from which optimisers are chained.

Factors are made Python floats, which leave the dtype of the arrays that they multiply alone.
A step count is an array with no axes, so that a caller can overwrite a whole state in place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numfuse import tree
from numfuse.api.parameters import require_clear, require_real
from numfuse.ir.devices import DeviceArray
from numfuse.optim._schedules import Schedule


class GradientTransformation(NamedTuple):
    """`init(params)` gives a state, and `update(updates, state, params=None)` new ones of both."""

    init: Callable[[Any], Any]
    update: Callable[..., tuple[Any, Any]]


class TraceState(NamedTuple):
    trace: Any


class ScaleByAdamState(NamedTuple):
    count: NDArray[np.int64]  # type: ignore[assignment]  # optax's name hides `tuple.count`.
    mu: Any
    nu: Any


class ScaleByScheduleState(NamedTuple):
    count: NDArray[np.int64]  # type: ignore[assignment]


def _widened(leaf: Any) -> Any:
    """In at least float32, since the squares of ordinary gradients leave the range of float16."""
    array = np.asarray(leaf)
    return array.astype(np.promote_types(array.dtype, np.float32), copy=False)


def _zeros(params: Any) -> Any:
    require_clear(params)
    # Arithmetic turns an array with no axes into a scalar, and a new type would recompile.
    return tree.map(lambda leaf: np.zeros_like(_widened(leaf))[()], params)


def _typed_like(updates: Any, sums: Any) -> Any:
    return tree.map(lambda update, total: np.asarray(update, total.dtype)[()], updates, sums)


def _scaled(updates: Any, factor: Any) -> Any:
    number = float(factor)
    return tree.map(lambda leaf: leaf * number, updates)


def _conjugated(updates: Any) -> Any:
    return tree.map(lambda leaf: leaf.conjugate() if np.iscomplexobj(leaf) else leaf, updates)


def _stepped(updates: Any, factor: Any, conjugate: bool | None) -> Any:
    """A negative factor makes a step downhill, which is along a complex gradient's conjugate."""
    if conjugate is None and any([np.iscomplexobj(leaf) for leaf in tree.leaves(updates)]):
        if factor < 0:
            require_real(updates)
    return _scaled(_conjugated(updates) if conjugate else updates, factor)


def _norm(leaves: list[Any]) -> Any:
    return np.sqrt(sum(np.sum(_squared(_widened(leaf))) for leaf in leaves))


def _squared(leaf: Any) -> Any:
    return leaf.real * leaf.real + leaf.imag * leaf.imag if np.iscomplexobj(leaf) else leaf * leaf


def _stateless(convert: Callable[[Any, Any], Any]) -> GradientTransformation:
    def init(params: Any) -> tuple[()]:
        require_clear(params)
        return ()

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        return convert(updates, params), state

    return GradientTransformation(init, update)


def apply_updates(params: Any, updates: Any) -> Any:
    """`params + updates`, leaf by leaf. Each leaf keeps its type, shape and dtype.

    Integers and bools, such as a table of indexes, have no gradient and are left as they are.
    A tied array is moved once, and stays tied.
    """

    def moved(leaf: Any, update: Any) -> Any:
        if np.asarray(leaf).dtype.kind in "biu":
            return leaf
        total = leaf + update
        if np.shape(total) != np.shape(leaf):
            raise ValueError(
                f"an update of shape {np.shape(update)} does not fit a parameter of shape "
                f"{np.shape(leaf)}"
            )
        if isinstance(leaf, DeviceArray):
            placed = leaf.copy()
            placed.assign(np.asarray(total, leaf.dtype, order="C"))
            return placed
        return np.asarray(total, leaf.dtype) if isinstance(leaf, np.ndarray) else type(leaf)(total)

    require_clear(params)
    leaves, structure = tree.flatten(params)
    pairs = zip(leaves, structure.flatten_up_to(updates), strict=True)
    return structure.unflatten([moved(leaf, update) for leaf, update in pairs])


def chain(*transformations: GradientTransformation) -> GradientTransformation:
    """Passes the updates through each transformation in turn."""
    for step in transformations:
        if not (hasattr(step, "init") and hasattr(step, "update")):
            raise TypeError(
                f"`chain` takes transformations such as `adam(1e-3)`, not a {type(step).__name__}"
            )

    def init(params: Any) -> tuple[Any, ...]:
        return tuple(step.init(params) for step in transformations)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if type(state) is not tuple or len(state) != len(transformations):
            raise ValueError("`state` did not come from this optimiser's `init` or `update`")
        states = []
        for step, own in zip(transformations, state, strict=True):
            updates, following = step.update(updates, own, params)
            states.append(following)
        return updates, tuple(states)

    return GradientTransformation(init, update)


def global_norm(updates: Any) -> Any:
    """The Euclidean norm of all the leaves together."""
    return _norm(tree.leaves(updates))


def clip(max_delta: float) -> GradientTransformation:
    """Limits each element to the range from `-max_delta` to `max_delta`."""
    if not max_delta >= 0:
        raise ValueError(f"`max_delta` must not be negative, but is {max_delta}")
    limit = float(max_delta)
    return _stateless(lambda updates, _: tree.map(lambda x: np.clip(x, -limit, limit), updates))


def clip_by_global_norm(max_norm: float) -> GradientTransformation:
    """Scales all updates down together, if their `global_norm` is above `max_norm`."""
    if not max_norm > 0:
        raise ValueError(f"`max_norm` must be positive, not {max_norm}")

    def clipped(updates: Any, params: Any) -> Any:
        # The parameters know best which arrays are tied.
        leaves = tree.structure(updates if params is None else params).flatten_up_to(updates)
        return _scaled(updates, 1 / np.maximum(_norm(leaves) / max_norm, 1))

    return _stateless(clipped)


def scale(step_size: float, *, conjugate: bool | None = None) -> GradientTransformation:
    """Multiplies the updates by a number, and with `conjugate=True` conjugates complex ones."""
    return _stateless(lambda updates, _: _stepped(updates, step_size, conjugate))


def scale_by_schedule(
    step_size_fn: Schedule, *, conjugate: bool | None = None
) -> GradientTransformation:
    """Multiplies the updates by a function of the number of earlier steps."""

    def init(params: Any) -> ScaleByScheduleState:
        require_clear(params)
        return ScaleByScheduleState(np.zeros((), np.int64))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        following = ScaleByScheduleState(np.asarray(state.count + 1))
        return _stepped(updates, step_size_fn(state.count[()]), conjugate), following

    return GradientTransformation(init, update)


def scale_by_learning_rate(
    learning_rate: float | Schedule, *, conjugate: bool | None = None
) -> GradientTransformation:
    """Multiplies by minus the rate, which turns a gradient into a step downhill.

    For complex parameters, `conjugate` must say whether the gradients are still to be conjugated,
    as those of `grad` are.
    """
    if callable(learning_rate):
        return scale_by_schedule(lambda count: -learning_rate(count), conjugate=conjugate)
    return scale(-learning_rate, conjugate=conjugate)


def add_decayed_weights(
    weight_decay: float = 0.0, mask: Any = None, *, conjugate: bool | None = None
) -> GradientTransformation:
    """Adds `weight_decay * params`, to those leaves for which `mask` is true.

    `mask` is a tree of bools like the parameters, or a function from the parameters to one.
    `conjugate` is as for the later step that scales by the learning rate.
    """
    rate = float(weight_decay)

    def decayed(update: Any, leaf: Any, is_decayed: bool = True) -> Any:
        return update + rate * leaf if is_decayed else update

    def convert(updates: Any, params: Any) -> Any:
        if params is None:
            raise ValueError("weight decay needs the parameters: `update(grads, state, params)`")
        if conjugate is None:
            require_real(params)
        decaying = _conjugated(params) if conjugate else params
        if mask is None:
            return tree.map(decayed, updates, decaying)
        # A layer that holds bools is callable too.
        is_function = callable(mask) and type(mask) is not type(params)
        return tree.map(decayed, updates, decaying, mask(params) if is_function else mask)

    return _stateless(convert)


def trace(decay: float, nesterov: bool = False) -> GradientTransformation:
    """Momentum: `trace = updates + decay * trace`."""
    rate = float(decay)

    def init(params: Any) -> TraceState:
        return TraceState(_zeros(params))

    def pushed(update: Any, previous: Any) -> Any:
        return update + rate * previous

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates = _typed_like(updates, state.trace)
        momentum = tree.map(pushed, updates, state.trace)
        return tree.map(pushed, updates, momentum) if nesterov else momentum, TraceState(momentum)

    return GradientTransformation(init, update)


def scale_by_adam(
    b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8, eps_root: float = 0.0
) -> GradientTransformation:
    """A running mean of the updates over their running root mean square, both unbiased."""
    if not (0 <= b1 < 1 and 0 <= b2 < 1):
        raise ValueError(f"`b1` and `b2` must be at least 0 and below 1, not {b1} and {b2}")
    b1, b2, eps, eps_root = float(b1), float(b2), float(eps), float(eps_root)

    def init(params: Any) -> ScaleByAdamState:
        return ScaleByAdamState(
            np.zeros((), np.int64), _zeros(params), _zeros(tree.map(np.real, params))
        )

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count, updates = state.count + 1, _typed_like(updates, state.mu)
        mu = tree.map(lambda old, new: b1 * old + (1 - b1) * new, state.mu, updates)
        nu = tree.map(lambda old, new: b2 * old + (1 - b2) * _squared(new), state.nu, updates)
        first, second = float(1 / (1 - b1**count)), float(1 / (1 - b2**count))

        def step(mean: Any, square: Any) -> Any:
            return mean * first / (np.sqrt(square * second + eps_root) + eps)

        return tree.map(step, mu, nu), ScaleByAdamState(np.asarray(count), mu, nu)

    return GradientTransformation(init, update)
