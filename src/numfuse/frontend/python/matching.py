"""The parts of a subject that a class pattern, as in `case Point(x, y=0)`, looks at.

An attribute that is stored is read wherever it is needed, which no program can tell. One that is
computed, as a property is, must be read once, so the rewritten `match` keeps it in a variable.
"""

from __future__ import annotations

from typing import Any

from numfuse.frontend.control.regions import for_each_option
from numfuse.frontend.python import objects
from numfuse.frontend.trace import current
from numfuse.frontend.values.tracers import Choice

TEXTS = (str, bytes, bytearray)  # `match` takes these for no sequences.
_SELF_MATCHING = (*TEXTS, int, float, dict, frozenset, list, set, tuple)


def _name(cls: type, key: int | str) -> str | None:
    """The attribute that a keyword or a position means. With None, it is the subject itself."""
    if isinstance(key, str):
        return key
    names = objects.declared(cls, "__match_args__")
    if names is None and issubclass(cls, _SELF_MATCHING) and not key:
        return None
    if key >= len(names or ()):
        raise TypeError(f"{cls.__name__}() accepts {len(names or ())} positional sub-patterns")
    return str((names or ())[key])


def read_part(item: Any, cls: type, key: int | str) -> Any:
    """A tuple of the part, if it is computed, and otherwise an empty one."""
    if type(item) is Choice:
        return for_each_option(item, lambda option: read_part(option, cls, key))
    if (name := _name(cls, key)) is None or not objects.is_computed(item, name):
        return ()
    try:
        return (objects.get_attribute(item, name),)
    except AttributeError:
        return None


def has_part(item: Any, cls: type, key: int | str, read: Any) -> Any:
    """A missing attribute fails the pattern."""
    if type(read) is Choice:
        return for_each_option(read, lambda option: has_part(item, cls, key, option))
    if read is None or len(read) or (name := _name(cls, key)) is None:
        return read is not None
    return current().call(hasattr, item, name)


def matched_part(item: Any, cls: type, key: int | str, read: Any) -> Any:
    if type(read) is Choice:
        return for_each_option(read, lambda option: matched_part(item, cls, key, option))
    if read:
        return read[0]
    name = _name(cls, key)
    return item if name is None else current().call(getattr, item, name)
