"""Numba's typed lists and dicts of numbers, as Python's own with conversions on the way in.

`convert` and `convert_key` give the Python number that the container would hand back. It cannot
leave compiled code, since only Numba can make the real thing.
"""

from __future__ import annotations

from typing import Any

from numfuse.frontend.values.structures import Standin


class _Typed(Standin):
    def __init__(self, held: Any, *settings: Any) -> None:
        self.held = held
        self.python_type, self.refuse, self.convert, self.convert_key = settings

    def __len__(self) -> int:
        return len(self.held)

    def __iter__(self) -> Any:
        return iter(self.held)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()

    def as_array(self) -> Any:
        self.refuse()

    def deconstruct(self, deconstructor: Any) -> Any:
        self.refuse()

    def __eq__(self, other: object) -> Any:
        self.refuse()

    __lt__ = __le__ = __gt__ = __ge__ = __delitem__ = __iadd__ = __reversed__ = __eq__


class TypedList(_Typed):
    def __getitem__(self, at: Any) -> Any:
        return self.held[self.convert_key(at)]

    def __setitem__(self, at: Any, item: Any) -> None:
        self.held[self.convert_key(at)] = self.convert(item)

    def __contains__(self, item: Any) -> bool:
        return self.convert(item) in self.held

    def append(self, item: Any) -> None:
        self.held.append(self.convert(item))

    def pop(self, at: Any = -1) -> Any:
        return self.held.pop(self.convert_key(at))


class TypedDict(_Typed):
    def __getitem__(self, key: Any) -> Any:
        return self.held[self.convert_key(key)]

    def __setitem__(self, key: Any, item: Any) -> None:
        self.held[self.convert_key(key)] = self.convert(item)

    def __contains__(self, key: Any) -> bool:
        return self.convert_key(key) in self.held

    def get(self, key: Any, default: Any = None) -> Any:
        return self.held.get(self.convert_key(key), default)

    def keys(self) -> Any:
        return self.held.keys()

    def values(self) -> Any:
        return self.held.values()

    def items(self) -> Any:
        return self.held.items()


def new_list(*settings: Any) -> TypedList:
    return TypedList([], *settings)


def new_dict(*settings: Any) -> TypedDict:
    return TypedDict({}, *settings)
