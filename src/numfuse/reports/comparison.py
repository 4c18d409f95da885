"""What `numfuse.check` returns, and how it compares two outcomes."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.ir.types import Array, is_bfloat16
from numfuse.reports.wording import in_seconds
from numfuse.tracing import containers

# By the size of a real component, as a share of an array's largest finite element.
_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-9}
_BFLOAT16_TOLERANCE = 5e-2
_COMPARABLE = 10  # Times NumPy's own error.
_MOST_LISTED = 10
_NUMBERS = (np.ndarray, np.generic, float, complex, int)


@dataclass(frozen=True, repr=False)
class Check:
    """True if the compiled function did what NumPy did, up to rounding."""

    __module__ = "numfuse"

    name: str
    differences: tuple[str, ...]
    max_error: float  # As a share of the largest element of the same array.
    numpy_seconds: float
    compiled_seconds: float
    compile_seconds: float
    notes: tuple[str, ...]

    @property
    def agrees(self) -> bool:
        return not self.differences

    @property
    def speedup(self) -> float:
        return self.numpy_seconds / self.compiled_seconds

    def __bool__(self) -> bool:
        return self.agrees

    def __repr__(self) -> str:
        closeness = f"to a relative error of {self.max_error:.1e}" if self.max_error else "exactly"
        verdict = f"agrees with NumPy {closeness}" if self.agrees else "DIFFERS from NumPy"
        listed = [f"  {text}" for text in self.differences[:_MOST_LISTED]]
        if rest := self.differences[_MOST_LISTED:]:
            listed.append(f"  and {len(rest)} more")
        times = (
            f"NumPy {in_seconds(self.numpy_seconds)}, compiled {in_seconds(self.compiled_seconds)}"
        )
        speed = f"{times}: speed-up {self.speedup:,.{2 if self.speedup > 0.1 else 4}f}x."
        speed += f" Compiling took {in_seconds(self.compile_seconds)}."
        return "\n".join([f"{self.name} {verdict}", *listed, speed, *self.notes])


def _has_equality(item: object) -> bool:
    """Copies of anything else are never equal, so they say nothing."""
    return any("__eq__" in vars(base) for base in type(item).__mro__[:-1])


def _leaves(name: str, item: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(item, _NUMBERS):
        yield name, item
    elif containers.is_container(item) and id(item) not in seen:
        seen.add(id(item))
        layout, parts = containers.split(item)
        for step, part in zip(containers.steps(layout), parts, strict=True):
            yield from _leaves(name + step, part, seen)


def _is_comparable(got: Array, want: Array, exact: Array) -> bool:
    """Whether its largest error is of the order of NumPy's."""
    if exact.shape != want.shape or exact.dtype.kind not in "fc":
        return False
    differs = (got != want) & ~(np.isnan(got) & np.isnan(want))
    with np.errstate(all="ignore"):
        ours, theirs = (np.abs(x.astype(exact.dtype) - exact)[differs].max() for x in (got, want))
    return bool(np.isfinite(theirs) and ours <= _COMPARABLE * theirs)


class Comparison:
    def __init__(self) -> None:
        self.differences: list[str] = []
        self.max_error = 0.0
        # By name, the floats that differ: each one's entry in the differences, and both arrays.
        self.suspects: dict[str, tuple[str, Array, Array]] = {}
        self._seen: dict[tuple[int, int], object] = {}

    def add(self, name: str, got: Any, want: Any) -> None:
        if got is want or (id(got), id(want)) in self._seen:
            return
        self._seen[id(got), id(want)] = got, want  # They stay alive, so that ids stay unique.
        if isinstance(got, np.generic) and type(want) in (bool, int, float, complex):
            want = np.result_type(got, want).type(want)  # A branch or loop may have promoted it.
        if type(got) is not type(want):
            self._differ(name, f"has type {type(got).__name__}", type(want).__name__)
        elif isinstance(want, _NUMBERS) and np.asarray(want).dtype.kind not in "OSU":
            self._add_arrays(name, np.asarray(got), np.asarray(want))
        elif isinstance(want, np.ndarray):
            self.add(name, got.tolist(), want.tolist())
        elif isinstance(want, np.random.Generator):
            self.add(f"{name}'s state", got.bit_generator.state, want.bit_generator.state)
        elif isinstance(want, np.random.RandomState):
            self.add(f"{name}'s state", got.get_state(), want.get_state())
        elif containers.is_container(want):
            self._add_containers(name, got, want)
        elif _has_equality(want) and not np.all(got == want):
            self._differ(name, f"is {reprlib.repr(got)}", reprlib.repr(want))

    def excuse(self, precise: Iterable[tuple[str, Any]]) -> bool:
        """Drop the differences that are like NumPy's own errors, as after cancellation.

        `precise` has NumPy's outcome for wider floats. Returns whether any was dropped.
        """
        count = len(self.differences)
        for name, exact in (leaf for part in precise for leaf in _leaves(*part, set())):
            if name in self.suspects:
                text, got, want = self.suspects.pop(name)
                if _is_comparable(got, want, np.asarray(exact)):
                    self.differences.remove(text)
        return len(self.differences) < count

    def _differ(self, name: str, got: str, want: str) -> None:
        self.differences.append(f"{name} {got}, where NumPy has {want}")

    def _add_containers(self, name: str, got: Any, want: Any) -> None:
        (layout, parts), (wanted_layout, wanted) = containers.split(got), containers.split(want)
        if isinstance(want, set) and got == want:
            return
        if (layout.items, layout.attributes) != (wanted_layout.items, wanted_layout.attributes):
            self._differ(name, f"is {reprlib.repr(got)}", reprlib.repr(want))
            return
        for step, *pair in zip(containers.steps(layout), parts, wanted, strict=True):
            self.add(name + step, *pair)

    def _add_arrays(self, name: str, got: Array, want: Array) -> None:
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            self._differ(
                name, f"is {got.dtype}{list(got.shape)}", f"{want.dtype}{list(want.shape)}"
            )
            return
        wrong = np.asarray(got != want)
        is_float = want.dtype.kind in "fc" or is_bfloat16(want.dtype)
        if wrong.any() and is_float:
            wrong = self._beyond_rounding(got, want)
        if wrong.any():
            first = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            count = f" ({wrong.sum():,} of {wrong.size:,} elements differ)" if first else ""
            place = f"{name}{list(first)}" if first else name
            self._differ(place, f"is {got[first]!s}", f"{want[first]!s}{count}")
            if is_float:
                self.suspects[name] = self.differences[-1], got, want

    def _beyond_rounding(self, got: Array, want: Array) -> Array:
        is_narrow = is_bfloat16(want.dtype)
        tolerance = _BFLOAT16_TOLERANCE if is_narrow else _TOLERANCES[want.real.dtype.itemsize]
        got, want = (x.astype(complex if x.dtype.kind == "c" else float) for x in (got, want))
        is_finite = np.isfinite(got) & np.isfinite(want)
        with np.errstate(all="ignore"):
            scale = np.abs(want[is_finite]).max(initial=0) or 1
            errors = np.where(is_finite, np.abs(got - want) / scale, 0)
        self.max_error = max(self.max_error, float(errors.max()))
        is_same = (got == want) | (np.isnan(got) & np.isnan(want))
        return np.where(is_finite, errors > tolerance, ~is_same)
