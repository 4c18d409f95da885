"""Trees of arrays in safetensors files, each array named by its path: `layers.0.weight`."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from numfuse.tracing import trees

_MOST_LISTED = 5


def _positions(leaves: list[Any], structure: trees.Structure) -> dict[str, int]:
    """Which leaves are stored, by name. An object's ints are, since one may be a step count."""
    found: dict[str, int] = {}
    for position, leaf in enumerate(leaves):
        name = ".".join(map(str, structure.path(position)))
        is_number = trees.number_kind(leaf) is not None
        if structure.is_static(position) or (structure.is_in_object(position) and not is_number):
            continue
        if not is_number:
            kind = leaf.dtype if isinstance(leaf, np.ndarray) else type(leaf).__name__
            raise TypeError(f"only arrays and numbers can be stored, but {name!r} is {kind}")
        if name in found or name == "__metadata__":  # The format keeps that name for itself.
            raise ValueError(f"the name {name!r} is already taken: rename a key")
        found[name] = position
    return found


def save(path: str | os.PathLike[str], weights: Any) -> None:
    """Writes the arrays of a model or any other tree. A failure leaves an earlier file intact."""
    leaves, structure = trees.flatten(weights)
    positions = _positions(leaves, structure)
    arrays = {name: np.asarray(leaves[at], order="C") for name, at in positions.items()}
    try:
        contents = safetensors.save(arrays)
    except SafetensorError as error:
        raise TypeError(f"safetensors cannot store these arrays: {error}") from None
    target = Path(path).resolve()  # Replace what a link points to, and not the link.
    if target.exists() and not target.is_file():
        raise FileExistsError(f"cannot save to {os.fspath(path)}: it is not a regular file")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if draft.exists():
            draft.unlink()


def _differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    found = []
    for name, leaf in wanted.items():
        array, own = stored.get(name), np.asarray(leaf)
        if array is None:
            found.append(f"{name!r} is missing")
        elif (array.shape, array.dtype) != (own.shape, own.dtype.newbyteorder("=")):
            found.append(f"{name!r} is {array.dtype}{array.shape}, not {own.dtype}{own.shape}")
    return found + [f"{name!r} is unexpected" for name in sorted(stored) if name not in wanted]


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """A new tree with the structure of `like` and the file's arrays, or else a dict by name.

    Names, shapes and dtypes must all agree with those of `like`.
    """
    with open(path, "rb"):  # Python's errors name the file and the cause.
        pass
    try:
        stored = safetensors.load_file(path)
    except (SafetensorError, TypeError, AttributeError) as error:  # The last two: unknown dtypes.
        raise ValueError(f"cannot read {os.fspath(path)} as safetensors: {error}") from None
    if like is None:
        return stored
    leaves, structure = trees.flatten(like)
    positions = _positions(leaves, structure)
    if problems := _differences(stored, {name: leaves[at] for name, at in positions.items()}):
        rest = len(problems) - _MOST_LISTED
        listed = problems[:_MOST_LISTED] + ([f"and {rest} more"] if rest > 0 else [])
        raise ValueError(f"{os.fspath(path)} does not fit the model: {'; '.join(listed)}")
    for name, at in positions.items():
        is_array = isinstance(leaves[at], np.ndarray)
        leaves[at] = stored[name] if is_array else type(leaves[at])(stored[name][()])
    return structure.build(leaves)
