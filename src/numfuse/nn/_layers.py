"""Layers: immutable dataclasses of arrays, so that a model is a tree of its own parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from numfuse import random
from numfuse.nn._arguments import Array, indexes, per_channel
from numfuse.nn._regularisers import layer_norm
from numfuse.nn._windows import Padding, Sizes, conv, sizes, window_shape

_STATIC = {"static": True}  # Part of the tree's structure, and not a parameter.


def _size(size: int, name: str) -> int:
    return sizes(size, 1, name)[0]


def _initial(key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """LeCun's uniform weights, which keep the variance of the layer's input."""
    limit = math.sqrt(3 / math.prod(shape[:-1]))
    return random.uniform(key, shape, dtype, -limit, limit)


@dataclass(frozen=True, eq=False)
class Dense:
    """`x @ weight + bias`, with `weight` of shape `(inputs, outputs)`."""

    weight: Array
    bias: Array | None = None

    @classmethod
    def init(
        cls,
        key: Array,
        inputs: int,
        outputs: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike = np.float32,
    ) -> Self:
        """A layer with random weights."""
        weight = _initial(key, (_size(inputs, "inputs"), _size(outputs, "outputs")), dtype)
        return cls(weight, np.zeros(outputs, dtype) if use_bias else None)

    def __call__(self, x: ArrayLike) -> Array:
        x = np.asarray(x)
        if self.weight.ndim != 2:
            raise ValueError(f"`weight` must have shape (inputs, outputs), not {self.weight.shape}")
        inputs, outputs = self.weight.shape
        if not x.ndim or x.shape[-1] != inputs:
            raise ValueError(f"this Dense layer takes shape (..., {inputs}), not {x.shape}")
        result = x @ self.weight
        return result if self.bias is None else result + per_channel(self.bias, outputs, "bias")


@dataclass(frozen=True, eq=False)
class Conv:
    """`conv` with its arguments."""

    weight: Array
    bias: Array | None = None
    stride: Sizes = field(default=1, metadata=_STATIC)
    padding: Padding = field(default="valid", metadata=_STATIC)
    dilation: Sizes = field(default=1, metadata=_STATIC)
    groups: int = field(default=1, metadata=_STATIC)

    @classmethod
    def init(
        cls,
        key: Array,
        inputs: int,
        outputs: int,
        window: Sequence[int],
        *,
        stride: Sizes = 1,
        padding: Padding = "valid",
        dilation: Sizes = 1,
        groups: int = 1,
        use_bias: bool = True,
        dtype: DTypeLike = np.float32,
    ) -> Self:
        """A layer with random weights. `window` has a size for each spatial axis."""
        groups = _size(groups, "groups")
        if _size(inputs, "inputs") % groups or _size(outputs, "outputs") % groups:
            raise ValueError(f"{inputs} inputs and {outputs} outputs do not form {groups} groups")
        weight = _initial(key, (*window_shape(window, "window"), inputs // groups, outputs), dtype)
        bias = np.zeros(outputs, dtype) if use_bias else None
        return cls(weight, bias, stride, padding, dilation, groups)

    def __call__(self, x: ArrayLike) -> Array:
        return conv(
            x,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
        )


@dataclass(frozen=True, eq=False)
class Embedding:
    """Looks up a row of `weight` for each integer."""

    weight: Array

    @classmethod
    def init(cls, key: Array, count: int, features: int, *, dtype: DTypeLike = np.float32) -> Self:
        """A table of standard normal rows."""
        return cls(random.normal(key, (_size(count, "count"), _size(features, "features")), dtype))

    def __call__(self, ids: ArrayLike) -> Array:
        return np.take(self.weight, indexes(ids, len(self.weight), "ids"), axis=0)


@dataclass(frozen=True, eq=False)
class LayerNorm:
    """`layer_norm` with its arguments."""

    weight: Array | None
    bias: Array | None = None
    eps: float = field(default=1e-5, metadata=_STATIC)

    @classmethod
    def init(cls, features: int, *, eps: float = 1e-5, dtype: DTypeLike = np.float32) -> Self:
        """A layer that at first only normalises."""
        return cls(np.ones(_size(features, "features"), dtype), np.zeros(features, dtype), eps)

    def __call__(self, x: ArrayLike) -> Array:
        return layer_norm(x, self.weight, self.bias, eps=self.eps)


@dataclass(frozen=True, eq=False)
class Chain:
    """Applies a list of layers and functions in turn."""

    layers: Sequence[Callable[[Any], Any]]

    def __post_init__(self) -> None:
        if not isinstance(self.layers, list | tuple):
            raise TypeError("a Chain takes a list of layers: `Chain([first, second])`")
        for layer in self.layers:
            if not callable(layer):
                raise TypeError(f"a Chain holds layers and functions, not a {type(layer).__name__}")

    def __call__(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x
