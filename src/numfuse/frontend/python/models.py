"""Models: stand-ins for a library's objects, with lowerings for their operators and methods.

`scipy.sparse.csr_array((data, indices, indptr))` gives a model, which holds the three traced
arrays. `matrix @ x` asks it for a lowering, and if the matrix leaves the function, the model says
how the real one is made. A real matrix that is passed in stays opaque, so it keeps its identity and
is no tree of parameters. It is *adopted* for each operation: a model is made of its attributes.

What a model does not cover is a graph break. For a real object, it is as if there were no model.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.host import effects
from numfuse.frontend.python import reading
from numfuse.frontend.python.objects import BoundMethod
from numfuse.frontend.trace import current
from numfuse.frontend.values import lowerings
from numfuse.frontend.values.lowerings import DECLINED, Unlowered
from numfuse.frontend.values.representations import TABLES
from numfuse.frontend.values.structures import Standin
from numfuse.frontend.values.tracers import BINARY_OPERATORS, COMPARISONS, Opaque

# By a class's name: its package, and what makes a model of an opaque instance.
ADOPTERS: dict[str, tuple[str, Callable[[Opaque], Model]]] = {}
TAKE_OBJECTS: set[Callable[..., Any]] = set()  # Lowerings that may be given models or opaque ones.
_NAMES = (*BINARY_OPERATORS, *(f"i{name}" for name in BINARY_OPERATORS), *COMPARISONS)
_OPERATORS = (
    *(getattr(operator, f"__{name}__") for name in (*_NAMES, "neg", "pos", "invert", "getitem")),
    *(abs, len, round, float, int),
)
_ON_RECEIVER = (getattr, hasattr, setattr, delattr, operator.setitem, operator.delitem)
_TO_ARRAY = (np.asarray, np.array, np.ravel, np.ascontiguousarray)


class Model(Standin):
    """Each of its lowerings may raise `Unlowered`."""

    attributes: ClassVar[Collection[str]] = ()
    methods: ClassVar[Collection[str]] = ()
    array: Any = None  # What `np.asarray` makes of it, if it is of a subclass of `ndarray`.

    def operate(self, function: Any, operands: Sequence[Any]) -> Any:
        raise Unlowered

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return lowerings.Lowering(name, getattr(self, name))(*args, **kwargs)

    def read(self, name: str) -> Any:
        return getattr(self, name)

    def assign(self, name: str, value: Any) -> None:
        raise Unlowered

    def lacks(self, name: str) -> bool:
        """Whether the real object is sure to have no such attribute."""
        return False

    def store(self, key: Any, value: Any) -> None:
        raise Unlowered

    def as_array(self) -> Any:
        raise Unlowered

    def refusal(self, what: str) -> CaptureError:
        return effects.graph_break(f"{what} of a {self.python_type.__name__}", None, ())

    def __bool__(self) -> bool:
        raise self.refusal("the truth")

    def __iter__(self) -> Any:
        raise self.refusal("the items")


def adopted(item: Any) -> Any:
    """A model of an opaque object that has one. Anything else stays as it is."""
    if type(item) is Opaque and (entry := ADOPTERS.get(type(item.example).__name__)):
        if type(item.example).__module__.startswith(entry[0]):
            with contextlib.suppress(Unlowered):
                return entry[1](item)
    return item


def _is_table(item: Any) -> bool:
    is_standin = isinstance(item, Standin) and not isinstance(item, Model)
    return (getattr(item, "python_type", None) if is_standin else type(item)) in TABLES


def owner_in(function: Any, args: Sequence[Any]) -> Any:
    """The model, or the object that may have one, whose lowering this call would be."""
    if type(function) is BoundMethod:
        args = [function.receiver]
    elif isinstance(function, Model):
        return function
    elif function is operator.getitem and args and _is_table(args[0]):
        return None  # A date may be its key.
    for item in args:
        is_adoptable = type(item) is Opaque and type(item.example).__name__ in ADOPTERS
        if is_adoptable or isinstance(item, Model):
            if type(function) is BoundMethod or any(function is one for one in _OPERATORS):
                return item
            own = _ON_RECEIVER + _TO_ARRAY * (not is_adoptable and item.array is not None)
            return item if item is args[0] and any(function is one for one in own) else None
    return None


def call(owner: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a call for which `owner_in` has given `owner`, or DECLINED."""
    is_real = type(owner) is Opaque
    if not is_real and (function is getattr or function is hasattr) and owner.lacks(args[1]):
        return DECLINED
    if is_real and (function is hasattr or (function is getattr and args[1:] != ("T",))):
        return DECLINED  # Its attributes can be read as they are.
    if isinstance(model := adopted(owner), Model):
        reading.read_all((args, kwargs), exposes=False)
        with contextlib.suppress(Unlowered):
            return _lower(model, function, args, kwargs)
    if is_real:
        return DECLINED
    name = function.name if type(function) is BoundMethod else lowerings.name_of(function)
    raise owner.refusal(f"`.{args[1]}`" if function in (getattr, setattr) else f"this `{name}`")


def _lower(model: Model, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if function is model or type(function) is BoundMethod:
        name = function.name if type(function) is BoundMethod else "__call__"
        if name in model.methods:
            return model.call(name, args, kwargs)
    elif function is getattr or function is hasattr:
        if args[1] in model.attributes or args[1] in model.methods:
            is_method = args[1] in model.methods
            found = BoundMethod(*args[:2]) if is_method else model.read(args[1])
            return function is hasattr or found
    elif function is setattr:
        return model.assign(*args[1:])
    elif function is operator.setitem:
        return model.store(*args[1:])
    elif function in _OPERATORS and not kwargs:
        return model.operate(function, args)
    elif function in _TO_ARRAY and "subok" not in kwargs:
        return current().call(function, model.array, *args[1:], **kwargs)
    raise Unlowered
