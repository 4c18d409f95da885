"""Text as a run-time value: a `str` is a vector of code points, and `bytes` one of bytes.

Text never changes, so it needs no cell. A slice is a window on the same vector, and one letter is
a scalar. With `s = "GATTACA"` and a run-time `i`:

    s             base [71, 65, 84, 84, 65, 67, 65], start 0, step 1, size 7
    s[i : i + 3]  that base, start i, step 1, size 3 or less
    s[::-1]       that base, start 6, step -1, size 7
    s[i]          the scalar base[i]

A string among the inputs starts as a constant. It becomes a run-time value once capture goes
through its letters. So it does if it is long or has changed between calls, unless it only selects
code, as in `mode == "fast"`. If run-time text leads to a refusal or a host call, capture starts
afresh with every string constant. `libraries.stdlib.text` has the operators and methods.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numfuse.frontend.decisions import Topic
from numfuse.frontend.origins import is_in_polyfill
from numfuse.frontend.trace import Leaf, current
from numfuse.frontend.values.reconstruction import Applied, Constant, Rebuild
from numfuse.frontend.values.tracers import NOTHING, TracedScalar, Tracer
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value, located
from numfuse.ir.types import INDEX, INDEX_SCALAR, Array, ArrayType, DType
from numfuse.ops import build
from numfuse.ops.indexing import Gather
from numfuse.ops.sources import Undefined
from numfuse.ops.tools import row

KINDS: dict[type, type] = {str: str, bytes: bytes, np.str_: str, np.bytes_: bytes}
CODES: dict[type, DType] = {
    cls: np.dtype(np.uint32 if kind is str else np.uint8) for cls, kind in KINDS.items()
}
_ENCODING = ("utf-32-le", "surrogatepass")
_WORD, _MULTIPLIER = np.dtype(np.uint64), 0x100000001B3
_MOST_UNROLLED = 8
_FEW_PARTS = 256


def encoded(text: str | bytes) -> Array:
    if isinstance(text, str):
        return np.frombuffer(text.encode(*_ENCODING), CODES[str])
    return np.frombuffer(text, CODES[bytes])


def decoded(codes: Array, cls: type) -> Any:
    return cls(codes.tobytes().decode(*_ENCODING) if KINDS[cls] is str else codes.tobytes())


class Text(Tracer):
    """Letter `i` is `base[start + step * i]`. A base with no axes is the one letter."""

    leaf: Leaf | None = None  # Of an input.
    is_only_carried = False  # Whether it is a run-time value merely because it has changed.

    def __init__(
        self, cls: type, base: Value, start: Dim = 0, step: Dim = 1, size: Dim | None = None
    ) -> None:
        super().__init__()
        self.python_type, self.base, self.start, self.step = cls, base, start, step
        self.size: Dim = (base.shape[0] if base.ndim else 1) if size is None else size
        self.trace.decisions.has_texts = True

    @property
    def kind(self) -> type:
        return KINDS[self.python_type]

    @property
    def codes(self) -> Value:
        self.check_live()
        if not self.base.ndim:
            return build.broadcast(self.base, (self.size,))
        return build.slice_axis(self.base, 0, self.start, self.size, self.step)

    def at(self, index: Dim) -> Value:
        """The code at an index that is in range."""
        self.check_live()
        return row(self.base, self.start + self.step * index) if self.base.ndim else self.base

    def item(self, index: Dim) -> Any:
        """`self[index]`, for an index that is in range."""
        note_walk()
        code = self.at(index)
        return Text(str, code) if self.kind is str else TracedScalar(as_int(code), True)

    def part(self, start: Dim, size: Dim, step: Dim = 1) -> Text:
        return Text(self.kind, self.base, self.start + self.step * start, self.step * step, size)

    def concrete(self, use: str) -> Any:
        if self.leaf is not None and not self.trace.objection:
            self.trace.decisions.require(Topic.SPECIALISED, self.leaf)
        return super().concrete(use)

    def deconstruct(self, deconstructor: Any) -> Rebuild:
        made = Applied(np.ndarray.tobytes, [deconstructor.operand(self.codes)])
        if self.kind is str:
            made = Applied(bytes.decode, [made, *map(Constant, _ENCODING)])
        return made if self.python_type is self.kind else Applied(self.python_type, [made])

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = self._call(iter, self)
        return items

    def __len__(self) -> int:
        return int(self._concrete_result(len, "a length"))


def as_int(code: Value) -> Value:
    wide = build.cast(code, INDEX)
    wide.low, wide.high = 0, min(np.iinfo(code.dtype).max, sys.maxunicode)
    return wide


class Among(NamedTuple):
    """`texts[tag]`, for constants."""

    texts: Sequence[str]
    tag: Value


class Described:
    """A string that only Python makes, unless compiled code needs it and knows its pieces."""

    pieces: Sequence[Any] | None = None  # Texts, integers and `Among`s, in a row.


def class_of_text(item: Any) -> type | None:
    """The class of what `as_text` takes. For anything else, None."""
    if type(item) is Text:
        return item.python_type
    if isinstance(item, Described):
        return str if item.pieces and current().decisions.allows_texts else None
    return type(item) if type(item) in KINDS else None


def kind_of_text(item: Any) -> type | None:
    """`str` or `bytes`, or None for what is no text."""
    cls = class_of_text(item)
    return cls and KINDS[cls]


def as_text(item: Any) -> Text:
    if type(item) is Text:
        return item
    if isinstance(item, Described):
        return concatenated(list(map(_spelled, item.pieces or ())))
    codes = encoded(item)
    return Text(type(item), build.constant(codes[0] if len(codes) == 1 else codes))


def _spelled(piece: Any) -> Text:
    if type(piece) is Among:
        return picked(*piece)
    if isinstance(piece, TracedScalar):
        return _decimal(build.cast(piece.value, INDEX))
    return as_text(str(piece) if type(piece) is int else piece)


def concatenated(parts: Sequence[Text]) -> Text:
    kept = [part for part in parts if part.size != 0] or parts[:1]
    if len(kept) == 1:
        return kept[0].part(0, kept[0].size)
    return Text(kept[0].kind, build.concatenate([part.codes for part in kept], 0))


def _decimal(value: Value) -> Text:
    word, is_negative = np.dtype(np.uint64), build.apply("less", value, 0)
    magnitude = build.cast(build.apply("absolute", value), word)

    def step(index: Value, rest: Value, _: Value) -> list[Value]:
        rest = build.apply("floor_divide", rest, 10)
        return [build.apply("not_equal", rest, 0), rest, build.add(index, 1)]

    count = build.repeat_while(20, [magnitude, build.constant(0, INDEX)], step)[1]
    size = dims.minimum(dims.maximum(count.dim + build.cast(is_negative, INDEX).dim, 1), 20)
    powers = build.constant([10**at for at in range(19, -1, -1)], word)
    powers = build.slice_axis(powers, 0, 20 - size, size)
    digits = build.apply("remainder", build.apply("floor_divide", magnitude, powers), 10)
    codes = build.cast(build.add(digits, ord("0")), CODES[str])
    is_sign = build.apply("less", build.iota((size,), 0), build.cast(is_negative, INDEX))
    return Text(str, build.select(is_sign, ord("-"), codes))


def picked(texts: Sequence[Any], tag: Value) -> Text:
    """`texts[tag]`, for constants of one class."""
    cls, sizes = type(texts[0]), np.array(list(map(len, texts)), INDEX)
    base, at = build.constant(encoded(cls().join(texts))), build.cast(tag, INDEX)
    if (sizes == 1).all():
        return Text(cls, row(base, at.dim))
    if (sizes == sizes[0]).all():
        return Text(cls, base, at.dim * int(sizes[0]), 1, int(sizes[0]))
    start, size = (Gather()(build.constant(one), at) for one in (sizes.cumsum() - sizes, sizes))
    return Text(cls, base, start.dim, 1, dims.maximum(size.dim, 0))


def wanted_at_run_time(item: Any, if_data: bool = False) -> None:
    """Start again with this constant as a run-time value, if it is an input that may be one.

    A string is taken for data if it is long, or has changed between calls.
    """
    trace = current()
    found = trace.constant_texts.get(id(item), ())
    if names := [name for name, is_data in found if is_data or not if_data]:
        trace.decisions.require(Topic.RUN_TIME_TEXT, *names)


def is_in_loop() -> bool:
    return any(scope.index for scope in current().scope.chain())


def note_walk() -> None:
    """Only in the user's own loops does compiled code save Python any work on a text."""
    if is_in_loop() and not is_in_polyfill():
        current().decisions.walks_text = True


def note_use(items: Iterable[Any]) -> None:
    """These may select code. As constants, they will show whether they are computed with too."""
    if leaves := [item.leaf for item in items if type(item) is Text and item.is_only_carried]:
        current().decisions.require(Topic.USED_TEXT, *leaves)


def is_size(size: Dim, other: Dim) -> Value:
    if isinstance(difference := size - other, int):
        return build.constant(difference == 0)
    return build.apply("equal", size, other)


def begins_with(text: Text, prefix: Text) -> Value:
    """For a prefix that is no longer than the text."""

    def matches(index: Dim) -> Value:
        return build.apply("equal", text.at(index), prefix.at(index))

    if isinstance(prefix.size, int) and prefix.size <= _MOST_UNROLLED:
        return build.all_of(*map(matches, range(prefix.size)))
    same = [build.constant(True)]
    with located(lambda: None):  # Python has no loop of its own here, so this saves no time.
        return build.repeat_while(prefix.size, same, lambda at, _: [matches(at.dim)] * 2)[0]


def provided(condition: Value, test: Callable[[], Value]) -> Value:
    """`condition and test()`."""
    return build.branch(condition, lambda: [test()], lambda: [build.constant(False)])[0]


def are_equal(one: Text, other: Text) -> Value:
    if one.kind is not other.kind:
        return build.constant(False)
    if isinstance(one.size, int):
        one, other = other, one
    return provided(is_size(one.size, other.size), lambda: begins_with(one, other))


def digest(text: Text) -> Value:
    """An int64 that equal texts share, and others rarely do."""

    def absorb(state: Value, index: Dim) -> Value:
        mixed = build.apply("bitwise_xor", state, build.cast(text.at(index), _WORD))
        return build.multiply(mixed, _MULTIPLIER)

    state = build.constant(_MULTIPLIER, _WORD)
    if isinstance(text.size, int) and text.size <= _MOST_UNROLLED:
        return build.cast(functools.reduce(absorb, range(text.size), state), INDEX)
    with located(lambda: None):  # As in `begins_with`.
        (state,) = build.repeat(text.size, [state], lambda at, state: [absorb(state, at.dim)])
    return build.cast(state, INDEX)


def digest_of(text: str | bytes) -> int:
    """As `digest`, for a real text."""
    state = _MULTIPLIER
    for code in encoded(text).tolist():
        state = (state ^ code) * _MULTIPLIER % 2**64
    return state - (state >> 63 << 64)


@dataclass(frozen=True)
class Letters:
    """The abstract value of a text. Its phis are one code, or else a size and the codes."""

    cls: type
    is_single: bool

    @staticmethod
    def of(item: Any) -> Letters:
        cls = class_of_text(item)
        assert cls is not None
        if type(item) is Text:
            return Letters(cls, item.size == 1)
        if not isinstance(item, Described):
            return Letters(cls, len(item) == 1)
        first, *rest = item.pieces or ()
        return Letters(cls, not rest and type(first) is Among and {*map(len, first.texts)} == {1})

    def covering(self, item: Any) -> Letters:
        return Letters(self.cls, self.is_single and Letters.of(item).is_single)

    def declare(self, types: list[ArrayType]) -> None:
        dtype, size = CODES[self.cls], dims.result(len(types))
        types += [ArrayType((), dtype)] if self.is_single else [INDEX_SCALAR]
        types += [] if self.is_single else [ArrayType((size,), dtype)]

    def phi_operands(self, item: Any) -> list[Value]:
        dtype = CODES[self.cls]
        if self.is_single:
            return [build.constant(0, dtype) if item is NOTHING else as_text(item).at(0)]
        codes = Undefined(ArrayType((0,), dtype))() if item is NOTHING else as_text(item).codes
        return [build.dim_value(codes.shape[0]), codes]

    def filled(self, phis: Iterator[Value]) -> Text:
        if not self.is_single and (size := next(phis)).expression is None:
            size.low = 0
        return Text(self.cls, next(phis))

    def items(self, columns: Iterator[Array], flats: Iterator[Array]) -> list[Any]:
        """The real texts in a dynamic list."""
        kind, first = KINDS[self.cls], next(columns)
        if self.is_single and kind is str:
            found = list(decoded(first, kind))
        elif self.is_single:
            found = _cut(first, np.arange(len(first)), np.ones(len(first), INDEX), kind)
        else:
            found = _cut(next(flats), next(columns), first, kind)
        return found if self.cls is kind else list(map(self.cls, found))


def _cut(codes: Array, starts: Array, sizes: Array, kind: type) -> list[Any]:
    """Parts of a text. Python splits at a separator several times faster than it slices."""
    stops = starts + sizes
    if len(starts) > _FEW_PARTS and np.array_equal(starts[1:], stops[:-1]) and codes.all():
        marked = np.insert(codes[starts[0] : stops[-1]], starts[1:] - starts[0], 0)
        parts: list[Any] = decoded(marked, kind).split("\0" if kind is str else b"\0")
        return parts
    return list(map(decoded(codes, kind).__getitem__, map(slice, starts.tolist(), stops.tolist())))
