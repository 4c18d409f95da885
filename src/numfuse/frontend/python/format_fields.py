"""Makes the lookups in a format's fields, so that they are guarded like any other.

`"{0.k} {1[2].real:.2f}".format(Model, [1, 2, y])` becomes `"{0} {1.real:.2f}".format(Model.k, y)`.
A lookup in a run-time value stays in the format, and is made when the text is.
"""

from __future__ import annotations

import _string  # type: ignore[import-not-found]
import itertools
import operator
import string
from collections.abc import Iterator
from types import BuiltinMethodType
from typing import Any, TypeAlias

from numfuse.frontend.trace import current
from numfuse.frontend.values.lowerings import DECLINED
from numfuse.frontend.values.structures import Standin
from numfuse.frontend.values.tracers import Tracer

_Step: TypeAlias = tuple[bool, int | str]  # Whether it is an attribute, and its name or key.
_parse = string.Formatter().parse


def formatted(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a call of `format` or `format_map` with such lookups, or else DECLINED."""
    if type(function) is BuiltinMethodType and type(function.__self__) is str:
        form = function.__self__
    elif (function is str.format or function is str.format_map) and args and type(args[0]) is str:
        form, args = args[0], args[1:]
    else:
        return DECLINED
    is_map = function.__name__ == "format_map" and len(args) == 1 and not kwargs
    if not (is_map or function.__name__ == "format"):
        return DECLINED
    try:
        keyed = _keyed(form)
        if not any(steps for _, steps in keyed) or (is_map and int in (type(k) for k, _ in keyed)):
            return DECLINED
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        fields = [
            (args[0], [(False, key), *steps]) if is_map else (given[key], steps)
            for key, steps in keyed
        ]
    except (ValueError, KeyError):  # Python rejects it in its own words.
        return DECLINED
    if not any(steps and _is_followed(value) for value, steps in fields):
        return DECLINED
    values, rests = zip(*itertools.starmap(_looked_up, fields), strict=True)
    names = (f"{at}{rest}" for at, rest in enumerate(rests))
    return current().call(_renamed(form, names).format, *values)


def _is_followed(item: Any) -> bool:
    return not isinstance(item, Tracer | Standin)


def _names(form: str) -> Iterator[str]:
    for _, name, spec, _ in _parse(form):
        if name is not None:
            yield name
            yield from _names(spec or "")


def _keyed(form: str) -> list[tuple[int | str, list[_Step]]]:
    """Each field's position or keyword, and its lookups."""
    split, automatic = (
        list(map(_string.formatter_field_name_split, _names(form))),
        itertools.count(),
    )
    firsts = [first for first, _ in split]
    if "" in firsts and int in map(type, firsts):
        raise ValueError(form)
    return [(next(automatic) if first == "" else first, list(steps)) for first, steps in split]


def _looked_up(value: Any, steps: list[_Step]) -> tuple[Any, str]:
    """How far capture gets, and the rest of the way."""
    rest = ""
    for is_attribute, step in steps:
        if _is_followed(value):
            value = current().call(getattr if is_attribute else operator.getitem, value, step)
        else:
            rest += f".{step}" if is_attribute else f"[{step}]"
    return value, rest


def _renamed(form: str, names: Iterator[str]) -> str:
    parts = []
    for text, name, spec, conversion in _parse(form):
        parts.append(text.replace("{", "{{").replace("}", "}}"))
        if name is not None:
            parts += ["{", next(names), f"!{conversion}" if conversion else ""]
            parts += [":", _renamed(spec or "", names), "}"]
    return "".join(parts)
