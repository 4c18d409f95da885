"""What `numfuse.check` returns, and how it compares two outcomes."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.frontend.values import structures
from numfuse.ir.types import Array, DType, is_bfloat16, kind_of
from numfuse.reports.jitter import epsilon
from numfuse.reports.wording import in_seconds

# By the size of a real component, as a share of the element itself.
_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-9}
_BFLOAT16_TOLERANCE = 5e-2
_COMPARABLE = 10  # Times NumPy's own error, or the effect of other rounding.
_UNMEASURED_ULPS = 100
_MOST_LISTED = 10
_NUMBERS = (np.ndarray, np.generic, float, complex, int)

Outcome = Iterable[tuple[str, Any]]  # By name, the result of a run and what it may have changed.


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


def _library_parts(item: Any) -> dict[str, Any] | None:
    """Of the library objects that hold floats, for which `==` would allow no rounding or NaN."""
    module = type(item).__module__
    if isinstance(item, Mapping):
        return {f"[{key!r}]": value for key, value in item.items()}
    if module.startswith("scipy.sparse") and hasattr(item, "tocoo"):
        entries = item.tocoo()
        return {".shape": item.shape, ".coords": entries.coords, ".data": entries.data}
    if not module.startswith("pandas") or not hasattr(item, "__array__"):
        return None
    if item.ndim == 2:
        return {".axes": item.axes, **{f"[{name!r}]": column for name, column in item.items()}}
    return {".axes": getattr(item, "axes", None), ".values": np.asarray(item)}


def _leaves(name: str, item: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(item, _NUMBERS):
        yield name, item
        for field in np.asarray(item).dtype.names or ():
            yield from _leaves(f"{name}[{field!r}]", np.asarray(item)[field], seen)
    elif structures.is_container(item) and id(item) not in seen:
        seen.add(id(item))
        layout, parts = structures.split(item)
        for step, part in zip(structures.steps(layout), parts, strict=True):
            yield from _leaves(name + step, part, seen)


def _tolerance(dtype: DType) -> float:
    if is_bfloat16(dtype):
        return _BFLOAT16_TOLERANCE
    return _TOLERANCES[min(np.finfo(dtype).dtype.itemsize, 8)]


def _wide(array: Array) -> Array:
    return array.astype(np.result_type(array.dtype if array.dtype.kind in "fc" else float, float))


def _distance(one: Array, other: Array) -> Array:
    """NaN where either is not finite."""
    with np.errstate(all="ignore"):
        return np.where(
            np.isfinite(one) & np.isfinite(other), abs(_wide(one) - _wide(other)), np.nan
        )


def _largest(array: Array) -> float:
    return float(abs(_wide(array[np.isfinite(array)])).max(initial=0))


@dataclass
class _Mismatch:
    """Two arrays, and the elements whose difference has not been explained."""

    name: str
    got: Array
    want: Array
    wrong: Array
    is_measured: bool = False  # Whether jittered runs have shown how far it can move.

    def allow(self, distance: Array | float, model: Array) -> None:
        self.wrong = self.wrong & ~(_distance(self.got, model) <= distance)

    def __str__(self) -> str:
        wrong = np.asarray(self.wrong)
        first = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        count = f" ({wrong.sum():,} of {wrong.size:,} elements differ)" if first else ""
        place = f"{self.name}{list(first)}" if first else self.name
        return f"{place} is {self.got[first]!s}, where NumPy has {self.want[first]!s}{count}"


def _is_float(array: Array) -> bool:
    return kind_of(array.dtype) in "fc"


class Comparison:
    def __init__(self) -> None:
        self.max_error = 0.0
        self._found: list[str | _Mismatch] = []
        self._seen: dict[tuple[int, int], object] = {}

    @property
    def differences(self) -> list[str]:
        return [str(item) for item in self._found if isinstance(item, str) or item.wrong.any()]

    def _suspects(self) -> list[_Mismatch]:
        arrays = (item for item in self._found if isinstance(item, _Mismatch))
        return [item for item in arrays if _is_float(item.want) and item.wrong.any()]

    @property
    def doubts(self) -> int:
        """How many finite floats differ, and so may yet turn out to differ by rounding."""
        finite = (x.wrong & np.isfinite(x.got) & np.isfinite(x.want) for x in self._suspects())
        return sum(int(mask.sum()) for mask in finite)

    def add(self, name: str, got: Any, want: Any) -> None:
        if got is want or (id(got), id(want)) in self._seen:
            return
        self._seen[id(got), id(want)] = got, want  # They stay alive, so that ids stay unique.
        if type(got) is not type(want):
            self._differ(name, f"has type {type(got).__name__}", type(want).__name__)
        elif isinstance(want, _NUMBERS) and np.asarray(want).dtype.kind not in "OSU":
            self._add_arrays(name, np.asarray(got), np.asarray(want))
            if isinstance(want, np.ma.MaskedArray):
                self.add(f"{name}.mask", got.mask, want.mask)
        elif isinstance(want, np.ndarray):
            self.add(name, got.tolist(), want.tolist())
        elif isinstance(want, np.random.Generator):
            self.add(f"{name}'s state", got.bit_generator.state, want.bit_generator.state)
        elif isinstance(want, np.random.RandomState):
            self.add(f"{name}'s state", got.get_state(), want.get_state())
        elif structures.is_container(want):
            self._add_containers(name, got, want)
        elif (parts := _library_parts(want)) is not None:
            own = _library_parts(got) or {}
            if own.keys() != parts.keys():
                self._differ(name, f"is {reprlib.repr(got)}", reprlib.repr(want))
            for step in filter(own.__contains__, parts):
                self.add(name + step, own[step], parts[step])
        elif _has_equality(want) and not np.all(got == want):
            self._differ(name, f"is {reprlib.repr(got)}", reprlib.repr(want))

    def _paired(self, outcome: Outcome) -> Iterator[tuple[_Mismatch, Array]]:
        """Each suspect, with what another run has in its place."""
        leaves = dict(leaf for part in outcome for leaf in _leaves(*part, set()))
        for suspect in self._suspects():
            other = np.asarray(leaves.get(suspect.name))
            if other.shape == suspect.want.shape and _is_float(other):
                yield suspect, other

    def excuse_by_precise(self, precise: Outcome) -> None:
        """Allow each element an error like NumPy's own, given its outcome for wider floats."""
        for suspect, exact in self._paired(precise):
            suspect.allow(_COMPARABLE * _distance(suspect.want, exact), exact)

    def excuse_by_jitter(self, one: Outcome, other: Outcome) -> None:
        """Allow each element to differ about as much as it does between two jittered runs.

        Those share any fault of the graph, so what lies between them is rounding alone.
        """
        earlier = {id(suspect): array for suspect, array in self._paired(one)}
        for suspect, array in self._paired(other):
            if id(suspect) in earlier:
                suspect.allow(_COMPARABLE * _distance(earlier[id(suspect)], array), suspect.want)
                suspect.is_measured = True

    def excuse_unmeasured(self) -> None:
        """Where jitter told nothing, judge an element beside the largest of its array.

        It must also keep half of the usual digits, unless it is lost in the largest's rounding.
        """
        for suspect in self._suspects():
            if not suspect.is_measured:
                want = suspect.want
                tolerance, largest = _tolerance(want.dtype), _largest(want)
                floor = _UNMEASURED_ULPS * epsilon(want.dtype) * largest
                own = np.fmax(math.sqrt(tolerance) * abs(_wide(want)), floor)
                suspect.allow(np.fmin(own, tolerance * largest), want)

    def note(self, difference: str) -> None:
        self._found.append(difference)

    def _differ(self, name: str, got: str, want: str) -> None:
        self.note(f"{name} {got}, where NumPy has {want}")

    def _add_containers(self, name: str, got: Any, want: Any) -> None:
        (layout, parts), (wanted_layout, wanted) = structures.split(got), structures.split(want)
        if isinstance(want, set) and got == want:
            return
        if (layout.items, layout.attributes) != (wanted_layout.items, wanted_layout.attributes):
            self._differ(name, f"is {reprlib.repr(got)}", reprlib.repr(want))
            return
        for step, *pair in zip(structures.steps(layout), parts, wanted, strict=True):
            self.add(name + step, *pair)

    def _add_arrays(self, name: str, got: Array, want: Array) -> None:
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            self._differ(
                name, f"is {got.dtype}{list(got.shape)}", f"{want.dtype}{list(want.shape)}"
            )
            return
        if want.dtype.names:
            for field in want.dtype.names:
                self.add(f"{name}[{field!r}]", got[field], want[field])
            return
        mismatch = _Mismatch(name, got, want, np.asarray(got != want))
        if want.dtype.kind in "mM":
            mismatch.wrong = mismatch.wrong & ~(np.isnat(got) & np.isnat(want))
        if mismatch.wrong.any() and _is_float(want):
            mismatch.wrong = mismatch.wrong & ~(np.isnan(got) & np.isnan(want))
            error = np.fmax.reduce(_distance(got, want), None, initial=0)
            self.max_error = max(self.max_error, float(error) / (_largest(want) or 1))
            # Subnormal numbers have fewer digits.
            tiny = np.finfo(np.float32 if is_bfloat16(want.dtype) else want.dtype).smallest_normal
            mismatch.allow(_tolerance(want.dtype) * np.fmax(abs(_wide(want)), tiny), want)
        if mismatch.wrong.any():
            self._found.append(mismatch)
