"""Takes apart a Python value that holds traced ones: see `reconstruction.py`."""

from __future__ import annotations

import functools
import operator
import traceback
from collections.abc import Callable, MappingView, Sequence
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.origins import is_user_frame, is_users
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import structures
from numfuse.frontend.values.mixed import Mixed
from numfuse.frontend.values.planes import is_masked_constant
from numfuse.frontend.values.reconstruction import (
    Applied,
    Constant,
    Container,
    Operand,
    Rebuild,
    Run,
    Selected,
    Shared,
)
from numfuse.frontend.values.texts import Text
from numfuse.frontend.values.tracers import Choice, Opaque, TracedArray, TracedScalar
from numfuse.frontend.values.wide_ints import Wide
from numfuse.ir.graph import Value
from numfuse.ops import build

Locate = Callable[..., Any]  # See `frontend.boundary.locating.Locator.locate`.
REAL_ERROR = "_nf_real"  # The attribute of an exception that stands for a run-time one.
_FUNCTION_PARTS = (
    *("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"),
)
_ITEM = operator.methodcaller("item")


class Deconstructor:
    """`of` reads traced values as they are now, and appends them to `values`."""

    ends_call = False  # If not, compiled code goes on, and would miss changes to what is built.

    def __init__(self) -> None:
        self.values: list[Value] = []
        self._known: dict[int, tuple[Any, Rebuild]] = {}

    def operand(self, value: Value) -> Operand:
        self.values.append(value)
        return Operand(len(self.values) - 1)

    def of(self, item: Any) -> Rebuild:
        key = id(item.identity if isinstance(item, TracedArray) else item)
        if key in self._known:
            return self._known[key][1]
        shared = Shared(self.number(key))
        self._known[key] = (item, shared)
        shared.rebuild = self._deconstruct(item, shared.key)
        return shared

    def number(self, key: int) -> int:
        """What a run calls the object whose id this is."""
        return len(self._known)

    def once(self, rebuild: Rebuild) -> Rebuild:
        """One that gives the same object throughout a run."""
        shared = Shared(self.number(id(rebuild)))
        self._known[id(rebuild)], shared.rebuild = (rebuild, shared), rebuild
        return shared

    def _deconstruct(self, item: Any, key: int) -> Rebuild:
        if isinstance(item, Wide):
            return item.deconstruct(self)
        if isinstance(item, TracedScalar):
            scalar = self.operand(item.value)
            if item.is_python:
                return Applied(_ITEM, [scalar])
            return Applied(operator.itemgetter(()), [scalar])
        if isinstance(item, TracedArray):
            return self.array(item)
        if isinstance(item, Mixed):  # As data, so that a native call needs no Python for it.
            item.check_live()
            return Applied(operator.getitem, [self.of(item.options), self.operand(item.tag)])
        if isinstance(item, Choice):
            return self._choice(item)
        if isinstance(item, structures.Standin | Opaque | Text):
            rebuild: Rebuild = item.deconstruct(self)
            return rebuild
        if structures.is_container(item):
            return self.container(item, key)
        return self.other(item, key)

    def listed_arrays(self) -> Locate | None:
        """Called for a dynamic list of arrays. What finds their originals, if anything does."""
        return None

    def plane(self, item: Any, is_copied: bool = False) -> list[Rebuild]:
        """A plane of a model, then the inputs in whose memory it may lie: see `planes`.

        With `is_copied`, the real array is a copy of it wherever it lies in no input.
        """
        return [self.of(item)]

    def may_pack(self, planes: Sequence[Any]) -> bool:
        """Whether the real array may be made by compiled code, of copies of these planes."""
        return False

    def boxed(self, value: Value) -> Rebuild:
        boxed = self.operand(value)
        return lambda run: boxed(run).item()

    def _choice(self, item: Choice) -> Rebuild:
        item.check_live()
        tag = self.operand(item.tag)
        return Selected(tag, [self.option(item, number) for number in range(len(item.options))])

    def option(self, choice: Choice, number: int) -> Rebuild:
        return self.of(choice.options[number])

    def array(self, item: TracedArray) -> Rebuild:
        """An array with these contents and this memory order, which shares with nothing."""
        stored = self.own(self.operand(build.transpose(item.value, item.order)))
        if item.is_swapped:
            stored = Applied(operator.methodcaller("astype", item.visible_dtype), [stored])
        axes = tuple(map(int, np.argsort(item.order)))
        if axes == tuple(range(item.ndim)):
            return stored
        return Applied(operator.methodcaller("transpose", axes), [stored])

    @staticmethod
    def own(array: Rebuild) -> Rebuild:
        return Applied(operator.methodcaller("copy"), [array])

    def container(self, item: Any, key: int) -> Rebuild:
        layout, values = structures.split(item)
        require_constant_keys(layout)
        return Container(key, layout, list(map(self.of, values)), self.of(layout.setting))

    def other(self, item: Any, key: int) -> Rebuild:
        if (value := current().original(item)) is not None:
            return self.boxed(value)
        if is_masked_constant(item):  # By its name, which another process can follow.
            return Applied(operator.attrgetter("ma.masked"), [Constant(np)])
        if isinstance(item, BaseException):
            return self._exception(item)
        if isinstance(item, functools.partial):
            parts = self.of((item.func, item.args, item.keywords))
            return lambda run: _partial(*parts(run))
        if isinstance(item, MethodType):
            if isinstance(held := item.__self__, structures.Standin) and held.representation:
                need = refuse("Python is given a method of this", "call it here")
                raise held.representation.give_up(need)
            parts = self.of((item.__func__, item.__self__))
            return lambda run: MethodType(*parts(run))
        if isinstance(item, BuiltinMethodType) and structures.is_container(item.__self__):
            owner, name = self.of(item.__self__), item.__name__
            return lambda run: getattr(owner(run), name)
        if isinstance(item, FunctionType) and (plain := current().plain_function(item)):
            return self._function(item, plain, key)
        is_stand_in = isinstance(item, FunctionType) and type(item.__globals__) is not dict
        if is_stand_in or (not isinstance(item, type | ModuleType) and current().birth(item) >= 0):
            return self._made_while_capturing(item)
        return Constant(item)

    def _function(self, item: FunctionType, make: Callable[..., FunctionType], key: int) -> Rebuild:
        names = item.__code__.co_freevars
        cells = {name: self.of(cell) for name, cell in zip(names, item.__closure__ or ())}  # noqa: B905
        held = {name: value for name in _FUNCTION_PARTS if (value := getattr(item, name))}
        attributes = self.of(held | vars(item))

        def rebuild(run: Run) -> Any:
            closure = {name: cell(run) for name, cell in cells.items()}
            if key not in run.built:  # It is, if one of its cells refers back to it.
                run.built[key] = made = make(closure)
                for name, value in attributes(run).items():
                    setattr(made, name, value)
            return run.built[key]

        return rebuild

    def _made_while_capturing(self, item: Any) -> Rebuild:
        if isinstance(item, MappingView):
            view = operator.methodcaller(type(item).__name__.removeprefix("dict_"))
            mapping = self.of(dict(item.mapping))  # type: ignore[attr-defined]
            return lambda run: view(mapping(run))
        raise refuse(
            f"a `{type(item).__name__}` that is made here cannot leave the compiled function",
            "convert it to a list, or make it outside the function",
        )

    def _exception(self, error: BaseException) -> Rebuild:
        if isinstance(real := vars(error).get(REAL_ERROR), Opaque):
            return self.of(real)
        cls = type(error)
        held = {name: value for name, value in vars(error).items() if name != REAL_ERROR}
        parts = self.of((error.args, held, error.__cause__, context_of(error)))
        hides_context = error.__suppress_context__

        def rebuild(run: Run) -> BaseException:
            args, attributes, cause, context = parts(run)
            # A user's constructor has already run, and may take other arguments than it keeps.
            made = cls.__new__(cls, *args) if is_users(cls) or not args else cls(*args)
            vars(made).update(attributes)
            made.__cause__, made.__context__ = cause, context
            made.__suppress_context__ = hides_context
            return made

        return rebuild


def context_of(error: BaseException) -> BaseException | None:
    """The exception that the captured code was handling, and not capture or the caller."""
    while (context := error.__context__) not in (None, current().callers_exception):
        assert context is not None
        frames = traceback.walk_tb(context.__traceback__)
        if not isinstance(context, CaptureError) and any(is_user_frame(one) for one, _ in frames):
            return context
        error = context
    return None


def require_constant_keys(layout: structures.Layout) -> None:
    """A layout holds its keys as they are, so none may be a stand-in."""
    for key in structures.nested(layout.items):
        is_function = isinstance(key, FunctionType) and type(key.__globals__) is not dict
        if is_function or (structures.is_container(key) and structures.is_mutable(type(key))):
            message = f"a `{type(key).__name__}` is a key in a dict or set that Python gets"
            raise refuse(message, "use a name or an index as the key")


def _partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)
