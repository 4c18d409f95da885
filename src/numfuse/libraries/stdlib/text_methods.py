"""The methods of run-time text. Each gives DECLINED for operands that it does not take.

What Unicode says of a letter, such as `isalpha` or its upper case, is asked of Python while
capturing, and kept in a table of two levels in which alike blocks of letters share a row.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from numfuse.frontend.boundary.session import session
from numfuse.frontend.boundary.sources import Fact
from numfuse.frontend.containers.deferred_text import Deferred
from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.python.operators import type_of
from numfuse.frontend.python.unpacking import collected
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import texts
from numfuse.frontend.values.convert import as_index, python_scalar, require
from numfuse.frontend.values.lowerings import DECLINED
from numfuse.frontend.values.slices import from_start
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.structures import read_whole
from numfuse.frontend.values.texts import Letters, Text, as_text, kind_of_text
from numfuse.frontend.values.tracers import Choice, Opaque, Tracer, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, Array
from numfuse.libraries.stdlib.polyfills import strings
from numfuse.libraries.stdlib.text_search import first_position, occurrences
from numfuse.ops import build
from numfuse.ops.indexing import Gather

METHODS: dict[str, Callable[..., Any]] = {}
_LINE_ENDS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_SIGMA = "\N{GREEK CAPITAL LETTER SIGMA}"  # Its lower case is another at the end of a word.
_MOST_CODES = 1 << 16
_BLOCK_BITS = 7
_BLOCK = 1 << _BLOCK_BITS
_IN_CONTEXT = 2**30  # For a letter whose other case is several letters, or depends on the rest.


def is_integer(item: Any) -> bool:
    cls = type_of(item)
    return isinstance(cls, type) and (cls in (int, bool) or issubclass(cls, np.integer))


def may_be_text(item: Any) -> bool:
    return type(item) in texts.KINDS or isinstance(item, Text | Deferred) or type(item) is Choice


def _each(text: Text) -> Value:
    return text.at(0) if text.size == 1 else text.codes


def _method(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The lowering gets the method's name, and its receiver as `Text`."""

    def register(lower: Callable[..., Any]) -> Callable[..., Any]:
        def call(name: str, owner: Any, *args: Any) -> Any:
            try:  # Python says whether it takes so many, and such kinds.
                getattr(kind_of_text(owner)(), name)(*map(_sample, args))  # type: ignore[misc]
            except (TypeError, AttributeError):
                return DECLINED
            except ValueError:
                pass
            return lower(name, as_text(owner), *args)

        METHODS.update({name: functools.partial(call, name) for name in names})
        return lower

    return register


def _sample(item: Any) -> Any:
    if kind := kind_of_text(item):
        return item if type(item) is kind else kind()
    if type(item) is tuple:
        return tuple(map(_sample, item))
    return item if item is None else 0 if is_integer(item) else object()


def _within(text: Text, start: Any = None, stop: Any = None) -> tuple[Text, Dim, Value]:
    """The part that a search covers, where that starts, and whether even `""` is found in it."""
    low, high = (
        default if item is None else dims.maximum(from_start(_bounded(item), text.size), 0)
        for item, default in ((start, 0), (stop, text.size))
    )
    high = dims.minimum(high, text.size)
    return text.part(low, dims.maximum(high - low, 0)), low, build.at_most(low, high)


def _bounded(item: Any) -> Dim:
    index = as_index(item)
    return max(min(index, 2**62), -(2**62)) if isinstance(index, int) else index


@_method("find", "rfind", "index", "rindex", "count")
def _search(name: str, text: Text, part: Any, *bounds: Any) -> Any:
    if not kind_of_text(part):
        return DECLINED
    text, start, is_proper = _within(text, *bounds)
    if name == "count":
        return python_scalar(build.select(is_proper, occurrences(text, as_text(part)), 0))
    at = first_position(text, as_text(part), name[0] == "r").dim
    is_found = build.all_of(is_proper, build.at_most(0, at))
    if name.endswith("index"):
        what = "substring" if text.kind is str else "subsection"
        require(is_found, ValueError, f"{what} not found")
    return python_scalar(build.select(is_found, start + at, -1))


def _has_end(text: Text, part: Text, is_last: bool) -> Value:
    rest = text.part(text.size - part.size if is_last else 0, part.size)
    fits = build.at_most(part.size, text.size)
    return texts.provided(fits, lambda: texts.begins_with(rest, part))


@_method("startswith", "endswith")
def _starts_or_ends(name: str, text: Text, parts: Any, *bounds: Any) -> Any:
    parts = parts if type(parts) is tuple else (parts,)
    if any(kind_of_text(part) is not text.kind for part in parts):
        return DECLINED
    text, _, is_proper = _within(text, *bounds)
    found = [_has_end(text, as_text(part), name == "endswith") for part in parts]
    return python_scalar(build.all_of(is_proper, build.any_of(*found)))


@_method("removeprefix", "removesuffix")
def _without_end(name: str, text: Text, part: Any) -> Text:
    part, is_last = as_text(part), name == "removesuffix"
    cut = build.select(_has_end(text, part, is_last), part.size, 0).dim
    return text.part(0 if is_last else cut, dims.maximum(text.size - cut, 0))


@_method("strip", "lstrip", "rstrip")
def _stripped(name: str, text: Text, letters: Any = None) -> Any:
    return current().call(strings.stripped, text, letters, name != "rstrip", name != "lstrip")


@_method("split")
def _split(name: str, text: Text, separator: Any = None, most: Any = -1) -> Any:
    if separator is None:
        return current().call(strings.words, text, fresh(_property(text, "isspace")), most)
    return current().call(strings.fields, text, separator, most)


@_method("splitlines")
def _lines(name: str, text: Text, keeps_ends: Any = False) -> Any:
    ends = _LINE_ENDS if text.kind is str else b"\n\r"
    return current().call(strings.lines, text, ends, keeps_ends)


@_method("partition", "rpartition")
def _partitioned(name: str, text: Text, separator: Any) -> Any:
    return current().call(strings.partitioned, text, as_text(separator), name == "rpartition")


@_method("ljust", "rjust", "zfill")
def _padded(name: str, text: Text, width: Any, *filler: Any) -> Any:
    letter = filler[0] if filler else "0" if name == "zfill" else " "
    if type(letter) is not str or text.kind is not str:
        return DECLINED
    return current().call(strings.padded, text, python_int(as_index(width)), letter, name)


def _translated(owner: Any, table: Any, *rest: Any) -> Any:
    """For a table of constants that gives one letter for each."""
    if rest or type(table) is not dict or kind_of_text(owner) is not str:
        return DECLINED
    pairs = [
        (old, ord(new) if type(new) is str and len(new) == 1 else new)
        for old, new in read_whole(table).items()
    ]
    if not all(type(code) is int and 0 <= code < _MOST_CODES for pair in pairs for code in pair):
        return DECLINED
    codes = _each(as_text(owner))
    found = np.arange(count := max(table, default=0) + 1, dtype=codes.dtype)
    found[list(table)] = [new for _, new in pairs]
    at = build.cast(build.apply("minimum", codes, count - 1), INDEX)
    is_listed = build.apply("less", codes, count)
    return Text(str, build.select(is_listed, Gather()(build.constant(found), at), codes))


@_method("replace")
def _replaced(name: str, text: Text, old: Any, new: Any, most: Any = None) -> Any:
    old, new = as_text(old), as_text(new)
    if old.size == 1 and new.size == 1 and most is None:
        is_old = build.apply("equal", _each(text), old.at(0))
        return Text(text.kind, build.select(is_old, new.at(0), _each(text)))
    return current().call(strings.replaced, text, old, new, -1 if most is None else most)


def _all_codes(kind: type) -> Array:
    return np.arange(sys.maxunicode + 1 if kind is str else 256, dtype=texts.CODES[kind])


def _class_members(kind: type, name: str) -> Array:
    if kind is bytes:
        return np.array([getattr(bytes([code]), name)() for code in range(256)])
    found: Array = getattr(np.strings, name)(_all_codes(kind).view("U1"))
    return found


def _digit_values(kind: type) -> Array:
    """What `int` takes each letter for."""
    found = np.where(_class_members(kind, "isspace"), strings.BLANK, strings.OTHER).astype(np.int8)
    found[0x1C:0x20] = strings.OTHER
    for code in np.flatnonzero(_class_members(kind, "isdecimal" if kind is str else "isdigit")):
        found[code] = int(chr(code))
    found[[ord("_"), ord("+"), ord("-")]] = strings.UNDERSCORE, strings.PLUS, strings.MINUS
    return found


def _case_distances(kind: type, name: str) -> Array:
    letters, method = texts.decoded(_all_codes(kind), kind), getattr(kind, name)
    found = np.zeros(len(letters), np.int32)
    for start in range(0, len(letters), _BLOCK):
        if method(block := letters[start : start + _BLOCK]) != block:
            for code in range(start, start + _BLOCK):
                other = method(letters[code : code + 1])
                found[code] = ord(other) - code if len(other) == 1 else _IN_CONTEXT
    if kind is str and name != "upper":
        found[ord(_SIGMA)] = _IN_CONTEXT
    return found


@functools.cache
def _table(kind: type, name: str) -> tuple[Array, Array]:
    """For each block of letters its row, and the rows. The last block stands for all after it."""
    describe = _class_members if name.startswith("is") else _case_distances
    found = _digit_values(kind) if name == "int" else describe(kind, name)
    rows: dict[bytes, int] = {}
    blocks = [rows.setdefault(row.tobytes(), len(rows)) for row in found.reshape(-1, _BLOCK)]
    while len(blocks) > 1 and blocks[-1] == blocks[-2]:
        blocks.pop()
    return np.array(blocks, np.int16), np.frombuffer(b"".join(rows), found.dtype)


def _property(text: Text, name: str) -> Value:
    blocks, rows = map(build.constant, _table(text.kind, name))
    codes = build.cast(_each(text), INDEX)
    block = build.apply("right_shift", codes, _BLOCK_BITS)
    row = build.cast(Gather()(blocks, build.apply("minimum", block, blocks.shape[0] - 1)), INDEX)
    column = build.apply("bitwise_and", codes, _BLOCK - 1)
    return Gather()(rows, build.add(build.multiply(row, _BLOCK), column))


@_method("isalpha", "isalnum", "isdigit", "isdecimal", "isnumeric", "isspace")
def _is_of_class(name: str, text: Text) -> Any:
    are_all = build.reduce("bitwise_and", _property(text, name))
    return python_scalar(build.all_of(build.at_most(1, text.size), are_all))


@_method("isupper", "islower")
def _is_in_case(name: str, text: Text) -> Any:
    has_own = build.reduce("bitwise_or", own := _property(text, name))
    if text.size == 1:
        return python_scalar(has_own)
    other = _property(text, "islower" if name == "isupper" else "isupper")
    is_titled = build.apply("greater", _property(text, "istitle"), own)
    has_other = build.reduce("bitwise_or", build.apply("bitwise_or", other, is_titled))
    return python_scalar(build.apply("greater", has_own, has_other))


def _is_ascii(text: Text) -> Value:
    return build.reduce("bitwise_and", build.apply("less", _each(text), 128))


_method("isascii")(lambda name, text: python_scalar(_is_ascii(text)))


def _refuse_if(flag: Value, is_plain: Callable[[Any], bool], message: str) -> None:
    """The guards keep out each input that is not plain. For such a call, strings are constants."""
    inputs, hint = session().inputs, "do that before the call"
    for position in sorted(inputs.texts):
        inputs.note_once(Fact(position, is_plain), f"the letters of {inputs.names[position]}")
        if not is_plain(inputs.flat.items[position]):
            raise refuse(message, hint)
    refuse_if(flag, message, hint)


def _is_plain_ascii(text: str | bytes) -> bool:
    return text.isascii()


def _has_plain_cases(text: str | bytes) -> bool:
    if isinstance(text, bytes) or text.isascii():
        return True
    return _SIGMA not in text and len(text.swapcase()) == len(text) == len(text.upper())


@_method("upper", "lower", "swapcase")
def _recased(name: str, text: Text) -> Text:
    distances = _property(text, name)
    is_special = build.reduce("bitwise_or", build.apply("equal", distances, _IN_CONTEXT))
    message = f"`{name}` meets a letter whose other case is not just one other letter"
    _refuse_if(is_special, _has_plain_cases, message)
    codes = _each(text)
    return Text(text.kind, build.add(codes, build.cast(distances, codes.dtype)))


def _recoded(kind: type, owner: Any, encoding: Any = "utf-8", *rest: Any) -> Any:
    is_plain = type(encoding) is str and encoding.lower() in ("ascii", "utf-8", "utf8", "latin-1")
    if rest or not is_plain or kind_of_text(owner) is kind:
        return DECLINED
    text = as_text(owner)
    message = "this text is not ASCII, and is encoded or decoded"
    _refuse_if(build.apply("invert", _is_ascii(text)), _is_plain_ascii, message)
    return Text(kind, build.cast(_each(text), texts.CODES[kind]))


def _join(separator: Any, items: Any, *rest: Any) -> Any:
    kind = kind_of_text(separator)
    if rest or isinstance(items, Opaque):
        return DECLINED
    if type(items) in texts.KINDS and not isinstance(separator, Tracer):
        return DECLINED
    is_bare = type(separator) is kind and not separator
    if is_bare and kind is str and type(items) is Text and items.kind is str:
        return items.part(0, items.size)
    listed = items if isinstance(items, ListStorage) else collected(items)
    if isinstance(listed, ListStorage):
        held = listed.representation.item
        if is_bare and kind and held == Letters(kind, True):
            first = as_index(listed.first)
            return Text(kind, listed.columns[0].value, first, 1, listed.size)
        return current().call(strings.joined, separator, listed)
    is_traced = any(type(one) is Text for one in (separator, *listed))
    if is_traced and all(kind_of_text(one) or type(one) is Choice for one in listed):
        return current().call(strings.joined, separator, listed)
    if listed is items or type(items) in (list, tuple):
        return DECLINED
    return current().call(current().call(getattr, separator, "join"), listed)


def _python_text(owner: Any, *rest: Any) -> Any:
    is_numpys = type(owner) is Text and owner.python_type is not owner.kind
    return owner.part(0, owner.size) if is_numpys and not rest else DECLINED


METHODS |= {
    "item": _python_text,
    "join": _join,
    "translate": _translated,
    "encode": functools.partial(_recoded, bytes),
    "decode": functools.partial(_recoded, str),
}


def in_order(text: Text) -> Text:
    return Text(text.kind, current().call(np.sort, fresh(text.codes)).value)


def _digit(text: Text, at: Any) -> Any:
    return python_scalar(build.cast(_property(text.part(as_index(at), 1), "int"), INDEX))


def parsed(item: Any, *rest: Any) -> Any:
    """`int(text)`."""
    if rest or not kind_of_text(item):
        return DECLINED
    text = as_text(item)
    return current().call(strings.single_digit if text.size == 1 else strings.parsed, text, _digit)


def as_array(item: Any, dtype: Any = float, *rest: Any) -> Any:
    """`np.frombuffer`."""
    if rest or kind_of_text(item) is not bytes or isinstance(dtype, Tracer):
        return DECLINED
    if np.dtype(dtype) not in (np.uint8, np.int8):
        return DECLINED
    array = fresh(build.cast(as_text(item).codes, np.dtype(dtype)))
    array.writeable, array.cell.read_only = False, True
    return array
