"""Branches and loops as functions, with JAX's signatures. They also run as plain Python.

They are written as a user would write them, and are captured like any other code.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.tracing.containers import is_container, join, split


def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands)` if `pred` is true, else `false_fun(*operands)`."""
    return true_fun(*operands) if pred else false_fun(*operands)


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """Apply `body_fun` to the value for as long as `cond_fun` holds of it."""
    value = init_val
    while cond_fun(value):
        value = body_fun(value)
    return value


def fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable[[Any, Any], Any],
    init_val: Any,
    *,
    unroll: int | bool | None = None,
) -> Any:
    """Apply `body_fun(i, value)` for each `i` in `range(lower, upper)`. `unroll` has no effect."""
    value = init_val
    for index in range(lower, upper):
        value = body_fun(index, value)
    return value


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` along the first axis of `xs`: the last carry, and all `y`.

    `xs` and `y` may be nested containers of arrays. `unroll` has no effect.
    """
    lengths = [len(x) for x in _leaves(xs)] + ([] if length is None else [length])
    if not lengths:
        raise ValueError("scan needs `xs` or `length`")
    count = lengths[0]
    for other in lengths[1:]:
        if other != count:
            raise ValueError(f"scan got first axes of different sizes, {count} and {other}")
    # The first step tells the results' types. With no steps, it is taken on zeros and dropped.
    first = count - 1 if reverse else 0
    if count:
        carry, y = f(init, _map(lambda x: x[first], xs))
    else:
        carry, y = init, f(init, _map(lambda x: np.zeros(x.shape[1:], x.dtype)[()], xs))[1]
    ys = _map(lambda item: np.empty((count, *np.shape(item)), np.asarray(item).dtype), y)
    if count:
        _store(ys, first, y)
    for step in range(1, count):
        index = count - 1 - step if reverse else step
        carry, y = f(carry, _map(lambda x, at=index: x[at], xs))
        _store(ys, index, y)
    return carry, ys


def _store(stacked: Any, index: int, item: Any) -> None:
    for array, row in zip(_leaves(stacked), _leaves(item), strict=True):
        array[index] = row


def _leaves(tree: Any) -> list[Any]:
    if is_container(tree):
        return [leaf for part in split(tree)[1] for leaf in _leaves(part)]
    return [] if tree is None else [tree]


def _map(convert: Callable[..., Any], tree: Any) -> Any:
    if is_container(tree):
        layout, parts = split(tree)
        return join(layout, [_map(convert, part) for part in parts])
    return None if tree is None else convert(tree)
