"""Decides what a call does while capturing. Operators and attributes are calls too."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import warnings
from collections.abc import Callable, Iterator, MappingView, Sequence
from types import (
    BuiltinMethodType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
)
from typing import Any

import numpy as np

from numfuse.frontend import budget, visits
from numfuse.frontend.boundary import unsourced
from numfuse.frontend.boundary.inputs import Namespace, resolved
from numfuse.frontend.boundary.session import session
from numfuse.frontend.boundary.signature import PLACEHOLDER, Wrapper, unwrapped
from numfuse.frontend.boundary.sources import Fixed
from numfuse.frontend.boundary.unsourced import Proxy
from numfuse.frontend.containers import iteration
from numfuse.frontend.containers.deferred_text import concatenated
from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.containers.tails import Tail
from numfuse.frontend.control import recursion
from numfuse.frontend.control.regions import branch, for_each_dtype, for_each_option
from numfuse.frontend.decisions import Topic
from numfuse.frontend.origins import Origin, is_covered, is_third_party, origin
from numfuse.frontend.polyfills import loops
from numfuse.frontend.polyfills.managers import Manager
from numfuse.frontend.polyfills.tables import Inner
from numfuse.frontend.python import (
    error_modes,
    examples,
    format_fields,
    library_calls,
    library_source,
    models,
    objects,
    python_builtins,
    reading,
    tabulation,
    warning_filters,
)
from numfuse.frontend.python.managers import barrier
from numfuse.frontend.python.objects import BoundMethod
from numfuse.frontend.python.operators import type_of
from numfuse.frontend.rewrite.functions import is_generated
from numfuse.frontend.silence import silenced
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import lowerings, structures
from numfuse.frontend.values.abstract_values import Buffer, Tree
from numfuse.frontend.values.lowerings import DECLINED, RULES, Lowering, Unlowered
from numfuse.frontend.values.mixed import Mixed
from numfuse.frontend.values.planes import is_planar_constant
from numfuse.frontend.values.slots import require_local
from numfuse.frontend.values.texts import Text
from numfuse.frontend.values.tracers import Choice, Opaque, Traced, TracedArray
from numfuse.frontend.values.wide_ints import Width
from numfuse.ops import build

_PLAIN = frozenset({int, float, bool, str, type(None), tuple})
_NEVER_CALLING = (getattr, setattr, hasattr, isinstance, super, operator.is_, operator.is_not)
_CAPTURE_ITSELF = ("numfuse.frontend.", "numfuse.libraries.stdlib.")
_MANAGER_CODE = contextlib.contextmanager(iter).__code__


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    budget.step(current())
    result = _call(function, args, kwargs)
    # A list or an iterator that nothing else refers to has just been made.
    if sys.getrefcount(result) <= _ONLY_OURS and type(result) not in _PLAIN:
        if structures.is_container(result) or isinstance(result, Iterator | MappingView):
            return current().born(result)
    return result


def _references_to_a_new_object() -> int:
    result = object()
    return sys.getrefcount(result)


_ONLY_OURS = _references_to_a_new_object()


def _call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cls = type(function)
    if cls is FunctionType and type(function.__globals__) is Namespace:
        return _call_rewritten(function, args, kwargs)
    if cls is Proxy or Proxy in map(type, args):
        function, *unwrapped = map(unsourced.unwrap, (function, *args))
        return _call(function, tuple(unwrapped), kwargs)
    if functools.partial in map(type, args):
        args = tuple(map(resolved, args))
    if function is np.printoptions or function is np.set_printoptions:
        current().decisions.require(Topic.SETS_PRINT_OPTIONS)
    if function is np.errstate:
        return error_modes.make_errstate(*args, **kwargs)
    if function is np.seterr or function is np.geterr:
        return error_modes.set_or_get(function, *args, **kwargs)
    if function is warnings.simplefilter or function is warnings.filterwarnings:
        return warning_filters.add(function, args, kwargs)
    if cls is np.errstate:
        return error_modes.decorate(function, *args, **kwargs)
    if error_modes.is_decorated(function):
        return _call(error_modes.undecorated(function), args, kwargs)
    if cls is MethodType and not lowerings.lookup(function):
        inner = function.__func__
        owner = function.__self__
        is_inherited = is_third_party(inner) and (
            structures.is_container(owner) or is_covered(owner)
        )
        is_followed = _has_own_code(inner) or is_inherited or error_modes.is_decorated(inner)
        if is_followed or lowerings.lookup(inner):
            return _call(inner, (owner, *args), kwargs)
    if cls is functools.partial:
        return _call(function.func, _filled(function.args, args), function.keywords | kwargs)
    if cls is np.vectorize:
        return _call(cls.__call__, (function, *args), kwargs)
    if cls is FunctionType and function.__code__ is _MANAGER_CODE:
        return call(Manager, call(function.__wrapped__, *args, **kwargs))
    if cls is Choice or cls is Mixed:
        return for_each_option(function, lambda option: call(option, *args, **kwargs))
    if cls is BuiltinMethodType and isinstance(function.__self__, GeneratorType):
        require_local(function.__self__)
        return function(*args, **kwargs)
    if (modelled := models.owner_in(function, args)) is not None:
        for item in structures.nested((args, kwargs)):
            if isinstance(item, Choice):
                return _for_each(function, args, kwargs, item)
        if (result := models.call(modelled, function, args, kwargs)) is not DECLINED:
            return result
    if cls is Opaque or cls is BoundMethod:
        owner, name = (
            (function, "__call__") if cls is Opaque else (function.receiver, function.name)
        )
        if (result := objects.call_readable(owner, name, args, kwargs)) is not DECLINED:
            return result
    if cls is Opaque:
        return library_calls.call_host_learning(function, args, kwargs)
    if cls is not BoundMethod and _has_own_code(function):
        return _call_own_code(function, args, kwargs)
    if not callable(function):
        raise TypeError(f"'{type_of(function).__name__}' object is not callable")
    if is_covered(function) and not lowerings.lookup(function):
        if not isinstance(function, type):
            return objects.call_special(function, "__call__", *args, **kwargs)
        make = functools.partial(objects.instantiate, function, args, kwargs)
        if (result := library_source.attempted(function, make)) is not DECLINED:
            return result
    return _call_library(function, args, kwargs)


def _filled(held: tuple[Any, ...], given: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments that a `functools.partial` passes on. The first given fill its placeholders."""
    gaps = [at for at, item in enumerate(held) if item is PLACEHOLDER]
    if len(given) < len(gaps):
        wanted = f"expected at least {len(gaps)}, got {len(given)}"
        raise TypeError(f"missing positional arguments in 'partial' call; {wanted}")
    fillers = dict(zip(gaps, given, strict=False))
    return (*(fillers.get(at, item) for at, item in enumerate(held)), *given[len(gaps) :])


def _call_rewritten(function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function.__code__ in current().decisions[Topic.RECURSIVE]:
        return recursion.call(function, args, kwargs, _inline)
    if function.__code__ in current().recursions:
        return recursion.reenter(function, args, kwargs, _inline)
    return _inline(function, args, kwargs)


def _inline(function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace, code = session(), function.__code__
    trace.calling.append(code)
    try:
        with budget.inlining(trace, code):
            result = function(*args, **kwargs)
    finally:
        trace.calling.pop()
    if code.co_flags & inspect.CO_GENERATOR:
        trace.generators.append(trace.born(result))
    return result


def _has_own_code(function: Any) -> bool:
    return origin(function) is not Origin.LIBRARY and not lowerings.lookup(function)


def _call_own_code(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(function, Wrapper):
        return call(unwrapped(function), *args, **kwargs)
    if origin(function) is Origin.NUMFUSE:
        for item in reading.read_parts((args, kwargs)):
            visits.note_order(item)
            if type(item) is Text and not _takes_text(function):
                item.concrete("a setting")
        return function(*args, **kwargs)
    if isinstance(function, type):
        return objects.instantiate(function, args, kwargs)
    if not isinstance(function, FunctionType):
        return objects.call_special(function, "__call__", *args, **kwargs)
    trace = session()
    if type(function.__globals__) is not unsourced.Globals:
        stand_in = trace.inputs.root(id(function), Fixed(function), function.__name__)
        return _call(stand_in, args, kwargs)
    unsourced.require_traceable(function)
    if trace.scope.parent and unsourced.may_change_objects(function.__code__):
        need = refuse(
            f"`{function.__qualname__}` has no source, so its assignments cannot be followed "
            "inside a branch or loop",
            "put it in a file or a notebook cell",
        )
        raise trace.decisions.make_static(trace.scope.site, need)
    reading.read_all((args, kwargs))
    if not is_generated(function):
        trace.expose()
    with barrier(lambda: BaseException if unsourced.has_handlers(function.__code__) else ()):
        return function(*args, **kwargs)


def _takes_text(function: Any) -> bool:
    """To the rest of numfuse, a string is a name or an option."""
    return str(getattr(function, "__module__", "")).startswith(_CAPTURE_ITSELF)


def _is_method_of_each(owner: Any, name: str) -> bool:
    """If so, the choice waits until the call, where its options need not be merged first."""
    kinds = map(type_of, owner.options) if isinstance(owner, Choice) else [None]
    found = (getattr(kind, name, None) for kind in kinds)
    return isinstance(name, str) and all(isinstance(one, MethodDescriptorType) for one in found)


def _inspects_numbers(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether a handler or Python itself would look at a number among these arguments."""
    if function in (min, max) or (function is operator.mod and isinstance(args[0], str)):
        return len(args) < 2
    if RULES.is_structural(function):
        return not RULES.only_stores(function, args)
    return bool(python_builtins.handler(function))


def _call_library(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function is getattr and len(args) == 2 and _is_method_of_each(*args):
        return BoundMethod(*args)
    if type(function) is BoundMethod and isinstance(function.receiver, Choice):
        return for_each_option(
            function.receiver, lambda one: call(call(getattr, one, function.name), *args, **kwargs)
        )
    if (text := format_fields.formatted(function, args, kwargs)) is not DECLINED:
        return text
    reading.before_call(function, args, kwargs)
    if not any(function is one for one in _NEVER_CALLING):
        session().hand_over((function, *args, *kwargs.values()))
    if (result := RULES.call_on_text(function, args, kwargs)) is not DECLINED:
        return result
    if (text := concatenated(function, args)) is not None:
        return text
    inspected = args[: python_builtins.inspected_arguments(function)]
    if Choice in map(type, inspected):
        return _for_each(function, args, kwargs, next(a for a in args if type(a) is Choice))
    if Mixed in map(type, inspected) and _inspects_numbers(function, args):
        return _for_each(function, args, kwargs, next(a for a in args if type(a) is Mixed))
    if (result := tabulation.tabulated(function, args, kwargs)) is not DECLINED:
        return result
    handler = python_builtins.handler(function)
    if handler and (result := handler(*args, **kwargs)) is not DECLINED:
        return result
    if type(function) is BoundMethod:
        lowering = lowerings.METHODS.get(function.name)
        return _lower(function, lowering, (function.receiver, *args), kwargs, args)
    if RULES.is_structural(function):
        return RULES.call_structural(function, args, kwargs)
    lowering = lowerings.lookup(function)
    if function is operator.getitem and not isinstance(args[0], Traced):
        lowering = lowerings.lookup(getattr(type(args[0]), "__getitem__", None))
    elif type(function) is MethodWrapperType:
        lowering = None
    return _lower(function, lowering, args, kwargs, args)


def _lower(
    function: Any,
    lowering: Lowering | None,
    operands: tuple[Any, ...],
    kwargs: dict[str, Any],
    args: tuple[Any, ...],
) -> Any:
    """`operands` are the arguments, after the receiver if the function is a method."""
    is_traced = is_opaque = False
    for leaf in structures.nested((operands, tuple(kwargs.values()))):
        if type(leaf) is Choice or (type(leaf) is Mixed and _needs_one_type(function, lowering)):
            return _for_each(function, args, kwargs, leaf)
        if isinstance(leaf, ListStorage) and lowering:
            return _with_array(function, args, kwargs, leaf)
        if isinstance(leaf, iteration.Range | iteration.ArrayCursor) and lowering:
            return _replacing(function, args, kwargs, leaf, leaf.as_array())
        if isinstance(leaf, Inner) and lowering:
            return _replacing(function, args, kwargs, leaf, call(Inner.copied, leaf))
        if isinstance(leaf, Tail) and lowering and _takes_arrays(function, operands):
            return _replacing(function, args, kwargs, leaf, leaf.numbers())
        is_traced |= isinstance(leaf, Traced)
        if isinstance(leaf, Opaque):
            is_receiver = lowering and lowering.reads_receiver and leaf is operands[0]
            is_opaque |= not (is_receiver and library_source.is_readable(leaf))
        is_opaque |= isinstance(leaf, models.Model) or is_planar_constant(leaf)
        if type(leaf) is Text and lowering:
            leaf.concrete("a setting")
    is_opaque = is_opaque and not (lowering and lowering.function in models.TAKE_OBJECTS)
    if lowering and not is_opaque and (is_traced or lowering.creates):
        try:
            return lowering(*operands, **kwargs)
        except Unlowered:
            pass
    if (result := RULES.call_planar(function, operands, kwargs)) is not DECLINED:
        return result
    if not lowering and (result := library_source.captured(function, args, kwargs)) is not DECLINED:
        return result
    return library_calls.call_unlowered(function, args, kwargs)


def _takes_arrays(function: Any, operands: tuple[Any, ...]) -> bool:
    """Whether a list is the same to it as an array, which is not so for `math.prod`."""
    is_numpys = type(function) is np.ufunc or str(getattr(function, "__module__", "")) == "numpy"
    return is_numpys or any(isinstance(first, TracedArray) for first in operands[:1])


def _needs_one_type(function: Any, lowering: Lowering | None) -> bool:
    """Text, and a host call with no result to learn, take a mixed number as it is."""
    if lowering:  # A solver's is too long to capture for each type.
        return not getattr(lowering.function, "takes_mixed", False)
    return examples.is_pure(function) and not library_calls.makes_text(function)


def _with_array(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic: ListStorage
) -> Any:
    """NumPy takes a list as an array. An empty one has a shape and a dtype of its own."""
    is_subscript = any(function is one for one in (operator.getitem, operator.setitem))
    if is_subscript and dynamic.python_type is tuple and args[1] is dynamic:
        raise dynamic.unsupported("use as an index for each axis")
    if (function is np.array or function is np.asarray) and args and args[0] is dynamic:
        if (result := RULES.call_planar(function, args, kwargs)) is not DECLINED:
            return result
    replace: Callable[[Any], Any] = functools.partial(_replacing, function, args, kwargs, dynamic)
    if (item := dynamic.representation.item) is None:
        return replace([])
    if isinstance(item, Tree) and issubclass(item.layout.cls, ListStorage):
        return replace(call(loops.to_arrays, dynamic))
    if isinstance(item, Width) and function in (np.array, np.asarray) and args[0] is dynamic:
        if np.dtype(args[1] if len(args) > 1 else kwargs.get("dtype")) == np.uint64:
            return replace(dynamic.as_array(np.dtype(np.uint64)))
    present = dynamic.dtypes()
    if function is np.array and list(present) == [np.dtype(float)]:
        if not isinstance(item, Tree | Buffer):
            return replace(dynamic.as_array())

    def if_full() -> Any:
        return for_each_dtype(present, lambda dtype: replace(dynamic.as_array(dtype)))

    def if_empty() -> Any:
        with silenced(RuntimeWarning):
            return replace([])  # No run may ever get here.

    return branch(build.at_most(1, dynamic.size), if_full, if_empty, is_guess=True)


def _for_each(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], choice: Choice) -> Any:
    if isinstance(choice, Mixed):
        if (result := RULES.call_mixed(function, args, kwargs)) is not DECLINED:
            return result
    replace: Callable[[Any], Any] = functools.partial(_replacing, function, args, kwargs, choice)
    if function in (zip, enumerate, reversed):  # An iterator cannot leave the branch that made it.
        return for_each_option(choice, lambda option: call(list, replace(option)))
    return for_each_option(choice, replace)


def _replacing(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], old: Any, new: Any
) -> Any:
    def replaced(item: Any) -> Any:
        if item is old:
            return new
        holds = not any(argument is old for argument in args) and any(
            leaf is old for leaf in structures.nested(item)
        )
        return structures.map_nested(replaced, item) if holds else item

    return call(function, *map(replaced, args), **{k: replaced(v) for k, v in kwargs.items()})
