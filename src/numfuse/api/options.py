"""The settings of one compiled function, and how they apply to a call's arguments."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.backends.protocol import Backend
from numfuse.backends.reference import Reference
from numfuse.capture.signature import ArraySpec, Walk


def _backend(choice: str | Backend, fast_math: bool) -> Backend:
    if isinstance(choice, Backend):
        return choice
    if choice == "reference":
        return Reference()
    if choice == "cpu":
        from numfuse.backends.cpu.backend import CPU  # LLVM is slow to load.

        return CPU(fast_math=fast_math)
    raise ValueError(f"unknown backend {choice!r}: use 'cpu', 'reference' or a Backend object")


@dataclass(frozen=True)
class Options:
    backend: Backend
    strict: bool
    fast_math: bool
    static: frozenset[str]
    dynamic: Mapping[str, Mapping[int, str]]

    @staticmethod
    def checked(
        function: Any,
        backend: str | Backend,
        strict: bool,
        fast_math: bool,
        static_argnames: str | Iterable[str],
        dynamic_axes: Mapping[str, Mapping[int, str]] | None,
    ) -> Options:
        static = frozenset(
            [static_argnames] if isinstance(static_argnames, str) else static_argnames
        )
        dynamic = dict(dynamic_axes or {})
        for name, axes in dynamic.items():
            pairs = axes.items() if isinstance(axes, Mapping) else [(None, None)]
            if not all(isinstance(axis, int) and isinstance(label, str) for axis, label in pairs):
                raise TypeError(f"dynamic_axes[{name!r}] must map axes to names, as {{0: 'batch'}}")
        parameters = _parameters(function)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            for name in sorted({*static, *dynamic} - {parameter.name for parameter in parameters}):
                raise ValueError(f"the function has no parameter named {name!r}")
        return Options(_backend(backend, fast_math), strict, fast_math, static, dynamic)

    def dynamic_arrays(self, named: Iterable[tuple[str, Any]]) -> dict[int, dict[int, str]]:
        """By id, the dynamic axes of each array in these arguments."""
        found: dict[int, dict[int, str]] = {}
        sizes: dict[str, tuple[int, str]] = {}
        for name, argument in named:
            if name not in self.dynamic:
                continue
            walk = Walk()
            walk.is_call = False
            walk.visit(argument)
            for array in (item for item in walk.items if isinstance(item, np.ndarray | ArraySpec)):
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


def _parameters(function: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # Some built-in functions do not say.
        return []


def positional_names(function: Any) -> tuple[Sequence[str], str]:
    """The names of the positional parameters, and the name that any further arguments share."""
    parameters = _parameters(function)
    rest = (item.name for item in parameters if item.kind is item.VAR_POSITIONAL)
    return [item.name for item in parameters if item.kind < item.VAR_POSITIONAL], next(rest, "args")
