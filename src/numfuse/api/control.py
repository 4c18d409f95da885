"""Branches and loops as functions, with JAX's signatures. They also run as plain Python.

They are written as a user would write them, and are captured like any other code.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.containers import trees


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

    `xs` and `y` may be nested containers of arrays, and every `x` gets the settings that `xs` has.
    `unroll` has no effect.
    """
    leaves, structure = trees.flatten(xs)
    sliced = [not structure.is_setting(at, leaf) for at, leaf in enumerate(leaves)]
    lengths = [len(leaf) for leaf, on in zip(leaves, sliced, strict=True) if on]
    lengths += [] if length is None else [length]
    if not lengths:
        raise ValueError("scan needs `xs` or `length`")
    count = lengths[0]
    for other in lengths[1:]:
        if other != count:
            raise ValueError(f"scan got first axes of different sizes, {count} and {other}")

    def position(step: int) -> int:
        return count - 1 - step if reverse else step

    def advance(carry: Any, pick: Callable[[Any], Any]) -> tuple[Any, Any]:
        parts = [pick(leaf) if on else leaf for leaf, on in zip(leaves, sliced, strict=True)]
        return f(carry, structure.build(parts))

    def take(carry: Any, step: int) -> tuple[Any, Any]:
        return advance(carry, lambda x: x[position(step)])

    def finish(carry: Any, *taken: list[Any]) -> tuple[Any, Any]:
        stacks = [
            np.empty((count, *np.shape(column[0])), np.result_type(*column))
            for column in zip(*taken, strict=True)
        ]
        if count:
            for step, own in enumerate(taken):
                _store(stacks, position(step), own)
        for step in range(len(taken), count):
            carry, y = take(carry, step)
            _store(stacks, position(step), stacked.leaves_of(y))
        return carry, stacked.build(stacks)

    # The first step tells the results' types. With no steps, it is taken on zeros and dropped.
    if count:
        carry, y = take(init, 0)
    else:
        carry, y = init, advance(init, lambda x: np.zeros(x.shape[1:], x.dtype)[()])[1]
    rows, stacked = trees.flatten(y)
    # A carry that starts as `0` has its real type only on the second step.
    if any(type(row) in (bool, int, float) for row in rows) and count > 1:
        carry, y = take(carry, 1)
        return finish(carry, rows, stacked.leaves_of(y))
    return finish(carry, rows)


def _store(stacks: list[Any], index: int, rows: list[Any]) -> None:
    for stack, row in zip(stacks, rows, strict=True):
        np.copyto(stack[index, ...], row)  # An assignment would round a float to an int.
