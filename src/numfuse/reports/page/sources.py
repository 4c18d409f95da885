"""The user's source, highlighted, around the lines that became code."""

from __future__ import annotations

import linecache
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

_CONTEXT = 6  # Lines on either side.
_FORMATTER = HtmlFormatter(nowrap=True, style="xcode")


class Line(NamedTuple):
    number: int
    code: Markup
    follows_gap: bool


def token_styles() -> str:
    return "\n".join(_FORMATTER.get_token_style_defs(".code"))  # type: ignore[no-untyped-call]


def excerpts(file: str, wanted: Mapping[int, object]) -> Iterator[Line]:
    """The whole file is highlighted, since a line may be in the middle of a string."""
    text = "".join(linecache.getlines(file))
    lines = pygments.highlight(text, PythonLexer(stripnl=False), _FORMATTER).split("\n")[:-1]
    near = {number + step for number in wanted for step in range(-_CONTEXT, _CONTEXT + 1)}
    shown = sorted({number for number in near if 1 <= number <= len(lines) and text} | {*wanted})
    for previous, number in zip([0, *shown], shown, strict=False):
        code = lines[number - 1] if text and 1 <= number <= len(lines) else "(no source)"
        yield Line(number, Markup(code), follows_gap=number > previous + 1 > 1)
