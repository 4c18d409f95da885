"""Trees of arrays in safetensors files, each array named by its path: `layers.0.weight`."""

from __future__ import annotations

import os
import warnings
from typing import Any

from numfuse.api.host import host
from numfuse.nn._files import drafts, encoding
from numfuse.nn._files.contents import Loading, Manifest


@host
def save(path: str | os.PathLike[str], weights: Any) -> None:
    """Writes the numbers of a model or any other tree, or names what it cannot store.

    A failure leaves an earlier file intact.
    """
    contents = Manifest(weights)
    contents.require_storable()
    tied = contents.tied
    tensors = {name: stored.tensor for name, stored in contents.stored.items() if name not in tied}
    with drafts.replacing(path) as file:
        encoding.write(file, tensors, tied)


def _by_name(reader: encoding.Reader) -> dict[str, Any]:
    names = {id(place): name for name, place in reader.places.items()}
    arrays = {key: reader.read(name) for key, name in names.items()}
    return {name: arrays[id(reader.places[name])] for name in sorted(reader.places)}


@host
def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """A new tree with the structure of `like` and the file's numbers, or else a dict by name.

    Names, shapes and dtypes must all agree with those of `like`. Arrays are tied where its arrays
    are, and live where they do.
    """
    with open(path, "rb") as file:
        reader = encoding.Reader(file, path)
        if like is None:
            return _by_name(reader)
        contents = Manifest(like)
        loading = Loading(contents, reader)
        loaded = loading.make(contents.root)
    if loading.absent:
        warnings.warn(
            f"{reader.path} is of version 1, which left out "
            f"{', '.join(map(repr, sorted(loading.absent)))}: the values in `like` are kept",
            stacklevel=3,
        )
    if loading.separated:
        pairs = "; ".join(f"{one!r} and {other!r}" for one, other in loading.separated)
        warnings.warn(
            f"{reader.path} has different values for what `like` holds twice, so these are "
            f"loaded untied: {pairs}",
            stacklevel=3,
        )
    return loaded
