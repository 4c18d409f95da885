"""The settings of one compiled function, and how they apply to a call's arguments."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.backends import registry
from numfuse.backends.protocol import Backend
from numfuse.frontend.boundary.signature import ArraySpec, reachable
from numfuse.ir.devices import DeviceArray

_ARRAYS = (np.ndarray, ArraySpec, DeviceArray)


@dataclass(frozen=True)
class Options:
    backend: Backend
    strict: bool
    fast_math: bool
    static: frozenset[str]
    dynamic: Mapping[str, Mapping[int, str]]
    debug_nans: bool = False

    @staticmethod
    def checked(
        function: Any,
        backend: str | Backend,
        strict: bool,
        fast_math: bool,
        static_argnames: str | Iterable[str],
        dynamic_axes: Mapping[str, Mapping[int, str]] | None,
        debug_nans: bool = False,
    ) -> Options:
        static = frozenset(
            [static_argnames] if isinstance(static_argnames, str) else static_argnames
        )
        dynamic = dict(dynamic_axes or {})
        for name, axes in dynamic.items():
            pairs = axes.items() if isinstance(axes, Mapping) else [(None, None)]
            if not all(isinstance(axis, int) and isinstance(label, str) for axis, label in pairs):
                raise TypeError(f"dynamic_axes[{name!r}] must map axes to names, as {{0: 'batch'}}")
        parameters = parameters_of(function)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            for name in sorted({*static, *dynamic} - {parameter.name for parameter in parameters}):
                raise ValueError(f"the function has no parameter named {name!r}")
        chosen = registry.chosen(backend, fast_math)
        return Options(chosen, strict, fast_math, static, dynamic, debug_nans)

    def keywords(self) -> dict[str, Any]:
        """As `jit` takes them."""
        same = {
            name: getattr(self, name) for name in ("backend", "strict", "fast_math", "debug_nans")
        }
        return {**same, "static_argnames": self.static, "dynamic_axes": self.dynamic}

    def dynamic_arrays(self, named: Iterable[tuple[str, Any]]) -> dict[int, dict[int, str]]:
        """By id, the dynamic axes of each array in these arguments."""
        found: dict[int, dict[int, str]] = {}
        sizes: dict[str, tuple[int, str]] = {}
        for name, argument in named:
            if name not in self.dynamic:
                continue
            for array in (item for item in reachable(argument) if isinstance(item, _ARRAYS)):
                rank = len(array.shape)
                for axis, label in self.dynamic[name].items():
                    if not -rank <= axis < rank:
                        raise ValueError(
                            f"dynamic_axes names axis {axis} of `{name}`, which has {rank}"
                        )
                    size, owner = sizes.setdefault(label, (array.shape[axis], name))
                    if size != array.shape[axis]:
                        raise ValueError(
                            f"the dynamic axis {label!r} has size {size} in `{owner}`, "
                            f"but {array.shape[axis]} in `{name}`"
                        )
                    found.setdefault(id(array), {})[axis % rank] = label
        return found


def parameters_of(function: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # Some built-in functions do not say.
        return []


def positional_names(function: Any) -> tuple[Sequence[str], str]:
    """The names of the positional parameters, and the name that any further arguments share."""
    parameters = parameters_of(function)
    rest = (item.name for item in parameters if item.kind is item.VAR_POSITIONAL)
    return [item.name for item in parameters if item.kind < item.VAR_POSITIONAL], next(rest, "args")
