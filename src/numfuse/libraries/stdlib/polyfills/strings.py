"""The methods of run-time text that are loops over other methods. They serve `bytes` too."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

# What a letter that is no digit may be to `int`.
BLANK, UNDERSCORE, PLUS, MINUS, OTHER = range(10, 15)


def joined(separator: Any, items: Iterable[Any]) -> Any:
    whole, kind = separator[:0], str if isinstance(separator, str) else bytes
    for position, item in enumerate(items):
        if not isinstance(item, kind):
            wanted = "str instance" if kind is str else "a bytes-like object"
            found = type(item).__name__
            raise TypeError(f"sequence item {position}: expected {wanted}, {found} found")
        if position:
            whole += separator
        whole += item
    return whole


def _is_among(text: Any, at: int, letters: Any) -> bool:
    letter = text[at] if isinstance(text, str) else text[at : at + 1]
    return letter.isspace() if letters is None else letter in letters


def stripped(text: Any, letters: Any, from_start: bool, from_end: bool) -> Any:
    start, stop = 0, len(text)
    while from_start and start < stop and _is_among(text, start, letters):
        start += 1
    while from_end and start < stop and _is_among(text, stop - 1, letters):
        stop -= 1
    return text[start:stop]


def words(text: Any, are_blank: Any, most: int) -> list[Any]:
    padded = np.ones(len(text) + 2, bool)
    padded[1:-1] = are_blank
    edges = np.flatnonzero(padded[1:] != padded[:-1])
    count = len(edges) // 2
    if 0 <= most < count:
        count, edges[2 * most + 1] = most + 1, len(text)
    return [text[edges[2 * at] : edges[2 * at + 1]] for at in range(count)]


def fields(text: Any, separator: Any, most: int) -> list[Any]:
    if not separator:
        raise ValueError("empty separator")
    found: list[Any] = []
    start = 0
    while start <= len(text):
        stop = text.find(separator, start)
        stop = len(text) if stop < 0 or len(found) == most else stop
        found.append(text[start:stop])
        start = stop + len(separator)
    return found


def lines(text: Any, ends: Any, keeps_ends: bool) -> list[Any]:
    found, start = [], 0
    while start < len(text):
        stop = start
        while stop < len(text) and not _is_among(text, stop, ends):
            stop += 1
        is_pair = text[stop : stop + 2] == ("\r\n" if isinstance(text, str) else b"\r\n")
        after = stop + 1 + is_pair
        found.append(text[start : after if keeps_ends else stop])
        start = after
    return found


def partitioned(text: Any, separator: Any, is_from_end: bool) -> tuple[Any, Any, Any]:
    if not separator:
        raise ValueError("empty separator")
    start = text.rfind(separator) if is_from_end else text.find(separator)
    stop = start + len(separator)
    if start < 0:
        start = stop = 0 if is_from_end else len(text)
    return text[:start], text[start:stop], text[stop:]


def padded(text: str, width: int, letter: str, name: str) -> str:
    cut = len(text) if name == "ljust" else int(name == "zfill" and text.startswith(("+", "-")))
    return text[:cut] + letter * max(width - len(text), 0) + text[cut:]


def replaced(text: Any, old: Any, new: Any, most: int) -> Any:
    whole, start, count = text[:0], 0, 0
    while count != most:
        stop = text.find(old, start + (count > 0 and not old))
        if stop < 0:
            break
        whole += text[start:stop]
        whole += new
        start, count = stop + len(old), count + 1
    return whole + text[start:]


def _no_integer(text: Any) -> ValueError:
    return ValueError(f"invalid literal for int() with base 10: {text!r:.200}")


def single_digit(text: Any, digit: Callable[[Any, int], int]) -> int:
    if (value := digit(text, 0)) > 9:
        raise _no_integer(text)
    return value


def parsed(text: Any, digit: Callable[[Any, int], int]) -> int:
    total, sign, last, is_closed = 0, 1, BLANK, False
    for at in range(len(text)):
        value = digit(text, at)
        if value == BLANK and last <= BLANK:
            is_closed = last < BLANK
        elif value < BLANK and not is_closed:
            total, last = 10 * total + sign * value, value
        elif value == UNDERSCORE and last < BLANK and not is_closed:
            last = value
        elif PLUS <= value <= MINUS and last == BLANK:
            sign, last = -1 if value == MINUS else 1, value
        else:
            raise _no_integer(text)
    if last >= BLANK:
        raise _no_integer(text)
    return total
