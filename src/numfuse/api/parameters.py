"""Refuses the leaves of a model of which an optimiser cannot tell what they are for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from numfuse.frontend.containers import trees
from numfuse.frontend.values import structures
from numfuse.frontend.values.tracers import Traced
from numfuse.ir.devices import DeviceArray


def _is_python_float(leaf: Any) -> bool:
    return (leaf.python_type if isinstance(leaf, Traced) else type(leaf)) in (float, complex)


def _is_float_scalar(leaf: Any) -> bool:
    kind = leaf.python_type if isinstance(leaf, Traced) else type(leaf)
    return trees.number_kind(leaf) in ("f", "c") and not hasattr(kind, "__len__")


def _how_to_declare(cls: type, field: Any) -> str:
    if field in getattr(cls, "__dataclass_fields__", {}):
        return f'give `{cls.__name__}.{field}` the default `field(metadata={{"static": True}})`'
    where = f"the class `{cls.__name__}`"
    if cls.__module__ in ("types", "argparse", "collections"):
        where = f"a subclass of `{cls.__name__}`"
    return f"put `static_fields = ({field!r},)` in {where}"


def _shared_parts_with_scalars(params: Any) -> Iterator[str]:
    """A number in a layer that is held twice is one number, but has no identity to say so."""
    seen: set[int] = set()

    def is_repeat(item: Any) -> bool:
        if not structures.is_container(item) or isinstance(item, tuple):
            return False
        is_seen = id(item) in seen
        seen.add(id(item))
        return is_seen

    parts, structure = trees.flatten(params, is_repeat)
    for at, part in enumerate(parts):
        if structures.is_container(part) and not structure.is_static(at):
            leaves, inner = trees.flatten(part)
            if any(_is_float_scalar(x) and not inner.is_static(n) for n, x in enumerate(leaves)):
                yield structure.name(at, "params")


def require_clear(params: Any) -> None:
    """A Python float in an object may be a weight, or a setting such as a layer's `eps`."""
    leaves, structure = trees.flatten(params)
    for at, leaf in enumerate(leaves):
        if _is_python_float(leaf) and (fields := structure.fields(at)):
            declared = [trees.declared_static(*field) for field in fields]
            if declared[-1] is None and not any(declared):
                raise TypeError(
                    f"`{structure.name(at, 'params')}` is a Python number in an object, so it may "
                    "be a parameter or a setting. To train it, make it an array, as with "
                    f"`np.array(value)`. To keep it fixed, {_how_to_declare(*fields[-1])}"
                )
    for name in _shared_parts_with_scalars(params):
        raise TypeError(
            f"`{name}` is held twice, but only arrays can be tied, and it has "
            "a number among its parameters. To train that as one, make it an array, as with "
            "`np.array(value)`. To train two, hold a copy"
        )


def require_real(updates: Any) -> None:
    """Downhill is along minus the conjugate of a gradient, which the caller may have taken."""
    leaves, structure = trees.flatten(updates)
    for at, leaf in enumerate(leaves):
        if (leaf.dtype.kind if isinstance(leaf, DeviceArray) else trees.number_kind(leaf)) == "c":
            if not structure.is_static(at):
                raise TypeError(
                    f"`{structure.name(at, 'params')}` is complex, so the way downhill depends on "
                    "whether its gradient has been conjugated. Give the optimiser `conjugate=True` "
                    "for gradients as `grad` returns them, or `conjugate=False` if you conjugate "
                    "them yourself"
                )
