"""The built-in functions that look at types, attributes and iterables rather than at numbers."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable
from types import MethodWrapperType, ModuleType
from typing import Any

from numfuse.frontend.boundary.session import session
from numfuse.frontend.containers import iteration
from numfuse.frontend.control import regions
from numfuse.frontend.control.generators import Pushable
from numfuse.frontend.heap.objects import PooledObject
from numfuse.frontend.origins import is_users
from numfuse.frontend.python import objects, operators
from numfuse.frontend.python.operators import type_of
from numfuse.frontend.trace import current
from numfuse.frontend.values import lowerings, structures
from numfuse.frontend.values.convert import truth
from numfuse.frontend.values.lowerings import DECLINED, HANDLERS
from numfuse.frontend.values.structures import Standin
from numfuse.frontend.values.tracers import Choice, Opaque, Traced, Tracer, python_int


def _type(*args: Any) -> Any:
    return type_of(*args) if len(args) == 1 else current().born(type(*args))


def _isinstance(item: Any, classes: Any) -> Any:
    if (cls := type_of(item)) is DECLINED:
        return cls
    if cls is not classes and (method := _own_test(classes, "__instancecheck__")):
        return current().call(bool, current().call(method, item))
    _watch_subclass(cls, classes)
    is_real = not isinstance(item, Tracer | Standin | Pushable)
    return isinstance(item, classes) if is_real else issubclass(cls, classes)


def _issubclass(cls: Any, classes: Any) -> Any:
    if method := _own_test(classes, "__subclasscheck__"):
        return current().call(bool, current().call(method, cls))
    if isinstance(cls, type):
        _watch_subclass(cls, classes)
    return DECLINED


def _own_test(cls: Any, name: str) -> Any:
    """The method by which the user's metaclass decides who belongs to this class, if any."""
    is_own = isinstance(cls, type) and is_users(objects.declared(type(cls), name))
    return objects.special(cls, name) if is_own else None


def _watch_subclass(cls: type, classes: Any) -> None:
    for other in structures.nested(getattr(classes, "__args__", classes)):
        session().classes.watch_subclass(cls, other)


def _callable(item: Any) -> Any:
    if type(item) is PooledObject:
        return objects.declared(item.python_type, "__call__") is not None
    objects.declared(type(item), "__call__")
    return DECLINED if isinstance(item, Opaque) else callable(item)


def _vars(*item: Any) -> Any:
    if not item:
        return _refusing("vars()")()
    is_namespace = isinstance(item[0], type | ModuleType | PooledObject)
    return objects.get_attribute(item[0], "__dict__") if is_namespace else vars(*item)


def _get_each(getter: operator.attrgetter[Any], item: Any) -> Any:
    paths: Any = getter.__reduce__()[1]
    get = functools.partial(current().call, getattr)
    found = tuple(functools.reduce(get, path.split("."), item) for path in paths)
    return found if len(found) > 1 else found[0]


def _getattr(owner: Any, name: str, *default: Any) -> Any:
    name = operators.concrete_key(name)
    if not default:
        return objects.get_attribute(owner, name)
    if isinstance(owner, Opaque):
        return DECLINED
    if objects.is_computed(owner, name):
        try:
            return objects.get_attribute(owner, name)
        except AttributeError:
            return default[0]
    return regions.branch(
        truth(_hasattr(owner, name)), lambda: objects.get_attribute(owner, name), lambda: default[0]
    )


def _hasattr(owner: Any, name: str) -> Any:
    name = operators.concrete_key(name)
    if isinstance(owner, Traced | Standin | Opaque) and type(owner) is not PooledObject:
        return DECLINED if isinstance(owner, Opaque) else hasattr(owner.python_type, name)
    own = objects.own_attribute(owner, name) if structures.is_container(owner) else None
    if isinstance(own, Choice) and not hasattr(objects.class_of(owner), name):
        return regions.for_each_option(own, lambda held: True, lambda: False)
    try:
        objects.get_attribute(owner, name)
    except AttributeError:
        return False
    return True


def _setattr(owner: Any, name: str, *value: Any) -> None:
    objects.set_attribute(owner, operators.concrete_key(name), *value)


def _len(item: Any) -> Any:
    if isinstance(item, iteration.Range):
        return python_int(iteration.indexed(item).count)
    if method := objects.special(item, "__len__"):
        return current().call(method)
    return objects.call_readable(item, "__len__", (), {}) if isinstance(item, Tracer) else len(item)


def _copy(function: Callable[[Any], Any], item: Any) -> Any:
    return DECLINED if isinstance(item, Opaque) else function(item)


def _replace(item: Any, /, **changes: Any) -> Any:
    kept = {
        field.name: getattr(item, field.name) for field in dataclasses.fields(item) if field.init
    }
    return current().call(type(item), **{**kept, **changes})


def _super(*args: Any) -> Any:
    if any(isinstance(item, Opaque) for item in args):
        raise lowerings.unsupported("`super` on a library's object", "call the method outside")
    if len(args) == 2 and type(args[1]) is PooledObject:
        return objects.PooledSuper(*args, args[1].python_type)
    return DECLINED


def _refusing(name: str) -> Callable[..., Any]:
    def refusal(*args: Any, **kwargs: Any) -> Any:
        raise lowerings.unsupported(f"`{name}`", "name the variables directly")

    return refusal


def _unless_opaque(builder: Callable[..., Any]) -> Callable[..., Any]:
    def handler(*args: Any, **kwargs: Any) -> Any:
        if builder is iteration.make_range:
            args = tuple(
                current().call(operator.index, a) if isinstance(a, Opaque) else a for a in args
            )
        return DECLINED if any(isinstance(a, Opaque) for a in args) else builder(*args, **kwargs)

    return handler


HANDLERS |= {
    **{function: _unless_opaque(builder) for function, builder in iteration.BUILDERS.items()},
    **{function: _refusing(function.__name__) for function in (eval, exec, locals, globals)},
    type: _type,
    super: _super,
    isinstance: _isinstance,
    getattr: _getattr,
    hasattr: _hasattr,
    setattr: _setattr,
    delattr: _setattr,
    object.__setattr__: objects.store_attribute,
    object.__getattribute__: objects.load_attribute,
    issubclass: _issubclass,
    vars: _vars,
    callable: _callable,
    len: _len,
    copy.copy: functools.partial(_copy, copy.copy),
    copy.deepcopy: functools.partial(_copy, copy.deepcopy),
    dataclasses.replace: _replace,
}
# How many leading arguments a function looks into. The others it only stores.
_INSPECTED: dict[Any, int] = {setattr: 2, object.__setattr__: 2, operator.setitem: 2}
_INSPECTED |= {map: 1, filter: 1}
_INSPECTED |= dict.fromkeys((Exception, ArithmeticError, RuntimeError, ValueError), 0)


def handler(function: Any) -> Callable[..., Any] | None:
    if type(function) is MethodWrapperType and function.__name__ == "__setattr__":
        return functools.partial(objects.store_attribute, function.__self__)
    if type(function) is MethodWrapperType and function.__name__ == "__getattribute__":
        return functools.partial(objects.load_attribute, function.__self__)
    if type(function) is operator.attrgetter:
        return functools.partial(_get_each, function)
    return HANDLERS.get(function) if isinstance(function, Hashable) else None


def inspected_arguments(function: Any) -> int | None:
    return _INSPECTED.get(function) if isinstance(function, Hashable) else None
