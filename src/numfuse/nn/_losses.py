"""Losses, one for each example or element. Take the mean, or weigh them first."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from numfuse.nn._activations import softplus
from numfuse.nn._arguments import Array, floats, indexes
from numfuse.nn._categories import log_softmax


def cross_entropy(logits: ArrayLike, labels: ArrayLike, *, label_smoothing: float = 0.0) -> Array:
    """The cross entropy of `softmax(logits)`, whose last axis runs over the classes.

    `labels` holds either class indexes, with that axis left out, or probabilities.
    `label_smoothing` is the share of each label that is spread over all the classes.
    """
    scores, targets = floats(logits), np.asarray(labels)
    if not scores.ndim or targets.shape not in (scores.shape, scores.shape[:-1]):
        raise ValueError(
            f"`logits` of shape {scores.shape} need `labels` of shape {scores.shape[:-1]} for "
            f"class indexes or {scores.shape} for probabilities, not {targets.shape}"
        )
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"`label_smoothing` must be from 0 to 1, not {label_smoothing}")
    classes = scores.shape[-1]
    if targets.ndim < scores.ndim:
        # A comparison fuses with the softmax, and its gradient needs no scatter.
        targets = indexes(targets, classes, "labels")[..., None] == np.arange(classes)
    weights = targets.astype(scores.dtype, copy=False)
    if label_smoothing:
        weights = weights * float(1 - label_smoothing) + float(label_smoothing / classes)
    logarithms = log_softmax(scores)
    # A class that is ruled out by a logit of -inf costs nothing if it has no weight.
    is_ruled_out = (weights == 0) & (logarithms == -np.inf)
    return -np.sum(weights * np.where(is_ruled_out, 0, logarithms), axis=-1)


def _matched(predictions: ArrayLike, targets: ArrayLike) -> tuple[Array, Array]:
    """Both, as floats. Broadcasting `(n, 1)` against `(n,)` would compare all pairs."""
    first, second = floats(predictions), np.asarray(targets)
    if first.shape != second.shape:
        raise ValueError(
            f"predictions of shape {first.shape} need targets of that shape, not {second.shape}"
        )
    return first, second.astype(first.dtype) if second.dtype.kind in "biu" else second


def binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """The cross entropy of `sigmoid(logits)`, for labels from 0 to 1."""
    scores, targets = _matched(logits, labels)
    return targets * softplus(-scores) + (1 - targets) * softplus(scores)


def squared_error(predictions: ArrayLike, targets: ArrayLike) -> Array:
    """`(predictions - targets) ** 2`."""
    return np.square(np.subtract(*_matched(predictions, targets)))


def absolute_error(predictions: ArrayLike, targets: ArrayLike) -> Array:
    """`abs(predictions - targets)`."""
    return np.abs(np.subtract(*_matched(predictions, targets)))


def huber_loss(predictions: ArrayLike, targets: ArrayLike, delta: float = 1.0) -> Array:
    """Half the squared error up to an error of `delta`, and a straight line beyond."""
    if not delta > 0:
        raise ValueError(f"`delta` must be positive, not {delta}")
    error = np.subtract(*_matched(predictions, targets))
    size, delta = np.abs(error), float(delta)
    return np.where(size <= delta, 0.5 * error * error, delta * (size - 0.5 * delta))[()]
