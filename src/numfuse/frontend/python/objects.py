"""Python's object model, spelled out so that the user's methods and properties are captured."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from numfuse.frontend.boundary.classes import FIELDS
from numfuse.frontend.boundary.session import session
from numfuse.frontend.boundary.signature import Wrapper, is_static
from numfuse.frontend.boundary.sources import Global as GlobalSource
from numfuse.frontend.boundary.sources import Lookup
from numfuse.frontend.control.raising import proxied
from numfuse.frontend.control.regions import for_each_option
from numfuse.frontend.heap.objects import ObjectPool, PooledObject
from numfuse.frontend.host.callbacks import call_host
from numfuse.frontend.origins import (
    Origin,
    is_covered,
    is_in_polyfill,
    is_modelled,
    is_users,
    origin,
)
from numfuse.frontend.python import library_source, reading
from numfuse.frontend.rewrite.functions import is_generated
from numfuse.frontend.trace import active, current, refuse
from numfuse.frontend.values import lowerings, representations, structures
from numfuse.frontend.values.lowerings import DECLINED
from numfuse.frontend.values.slots import Global, before_change
from numfuse.frontend.values.structures import Standin, Transparent
from numfuse.frontend.values.tracers import NOTHING, UNBOUND, Choice, Opaque, Traced

_STAND_INS_OWN = ("__globals__", "__code__", "__closure__", "__annotations__")
_INTERCEPTORS = ("__getattr__", "__getattribute__", "__setattr__", "__delattr__")
_LOADERS = frozenset({"import_module", "__import__", "globals"})
_IN_PYTHON = (FunctionType, property, staticmethod, classmethod, functools.cached_property, Wrapper)


@dataclass(frozen=True, eq=False)
class BoundMethod(Transparent):
    """A method of something traced. At run time, in a host call, its receiver is real."""

    receiver: Any
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if trace := active():
            return trace.call(self, *args, **kwargs)
        return getattr(self.receiver, self.name)(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class PooledSuper:
    """As `super`, which takes only real instances."""

    __thisclass__: type
    __self__: PooledObject
    __self_class__: type


def _nothing() -> None:
    pass


def class_attribute(cls: type, name: str, after: type | None = None) -> Any:
    """As Python looks `name` up on a class, without binding it. UNBOUND if it is missing."""
    inputs, bases = session().inputs, session().classes.bases(cls)
    for base in bases[bases.index(after) + 1 if after else 0 :]:
        fetched = inputs.namespaces.get(id(base))
        written = UNBOUND if fetched is None else fetched.get(name, UNBOUND)
        found = vars(base).get(name, UNBOUND) if written is UNBOUND else written
        is_state = isinstance(found, _IN_PYTHON) or not (_is_built_in(found) or name[:2] == "__")
        if found is not UNBOUND and is_state and _may_be_patched(base):
            return inputs.namespace(base)[name]
        if _may_be_patched(base):
            inputs.watch(base, name)
        if found is not UNBOUND:
            return found
    return UNBOUND


def _is_built_in(found: Any) -> bool:
    return hasattr(type(found), "__get__") and not is_users(type(found))


def _may_be_patched(cls: type) -> bool:
    return session().classes.may_be_patched(cls)


def declared(cls: type, name: str) -> Any:
    """As `class_attribute`, for a caller that only asks what kind of thing it is, if any."""
    found = session().classes.declared(cls, name)
    return None if found is UNBOUND else found


def _bind(found: Any, name: str, owner: Any, cls: type) -> Any:
    """The descriptor protocol. `owner` is NOTHING for a lookup on the class itself."""
    call = current().call
    if isinstance(found, staticmethod):
        return found.__func__
    if isinstance(found, classmethod):
        return MethodType(found.__func__, cls)
    if owner is NOTHING and isinstance(found, _IN_PYTHON):
        return found
    # What stands in for a wrapper may be any callable, but the wrapper itself binds.
    is_wrapped = isinstance(inspect.getattr_static(cls, name, None), Wrapper)
    if is_wrapped or isinstance(found, FunctionType | Wrapper):
        return MethodType(found, owner)
    if isinstance(found, property) and found.fget:
        return call(found.fget, owner)
    if type(owner) is PooledObject and isinstance(found, MemberDescriptorType):
        raise _missing(owner, name)
    if type(owner) is PooledObject and isinstance(found, functools.cached_property):
        owner.give_up()
    if isinstance(found, functools.cached_property):
        value = call(found.func, owner)
        before_change(owner, name)
        structures.set_attribute(owner, name, value)
        return value
    if not hasattr(type(found), "__get__"):
        return found
    return call_special(found, "__get__", None if owner is NOTHING else owner, cls)


def has_methods(cls: type) -> bool:
    """Whether this class's special methods take and return traced values."""
    return is_modelled(cls) or issubclass(cls, Standin)


def class_of(owner: Any) -> Any:
    """The class in which its methods are looked up."""
    return owner.python_type if type(owner) is PooledObject else type(owner)


def special(owner: Any, name: str) -> Any:
    """A special method that the user wrote, bound to `owner`, or None."""
    cls = class_of(owner)
    if not has_methods(cls):
        return None
    found = class_attribute(cls, name)
    if isinstance(found, _IN_PYTHON):
        return _bind(found, name, owner, cls)
    is_borrowed = getattr(found, "__name__", name) != name and hasattr(found, "__objclass__")
    return found.__get__(owner) if is_borrowed else None  # As `__getattr__ = dict.__getitem__`.


def call_special(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if method := special(owner, name):
        return current().call(method, *args, **kwargs)
    if declared(class_of(owner), name) is None:
        raise TypeError(f"'{class_of(owner).__name__}' object has no `{name}` method")
    if getattr(type(owner), name) is not object.__init__:
        reading.read_all((owner, args, kwargs))
    return getattr(type(owner), name)(owner, *args, **kwargs)


def _missing(owner: Any, name: str) -> AttributeError:
    cls = owner.python_type if isinstance(owner, Traced | Standin) else type(owner)
    return AttributeError(f"'{cls.__name__}' object has no attribute '{name}'")


def _hide_insides(owner: Any, name: str) -> None:
    """To the user's code, a stand-in has only the attributes of its Python type."""
    if isinstance(owner, Standin) and not is_in_polyfill() and not hasattr(owner.python_type, name):
        if owner.python_type.__dictoffset__ and owner.representation is None:
            raise lowerings.unsupported(f"`.{name}` of this object", "make the object outside")
        if owner.python_type.__dictoffset__:  # It may be given any, as a Counter may.
            need = refuse("this container cannot have attributes here", "use a variable")
            raise owner.representation.give_up(need)
        raise _missing(owner, name)


def get_attribute(owner: Any, name: str) -> Any:
    if type(owner) is PooledObject and name != "__class__":
        return owner.give_up() if name == "__dict__" else _instance_attribute(owner, name)
    _hide_insides(owner, name)
    if isinstance(owner, Traced):
        return _traced_attribute(owner, name)
    if isinstance(owner, Standin) and name == "__class__":
        return owner.python_type
    if isinstance(owner, ModuleType):
        return _module_attribute(owner, name)
    if isinstance(owner, BaseException) and (real := proxied(owner)) is not None:
        owner = real
    if isinstance(owner, Opaque):
        return _opaque_attribute(owner, name)
    if name == "__dict__":
        structures.read_whole(owner)
    if isinstance(owner, FunctionType) and name in _STAND_INS_OWN and is_users(owner):
        if current().decisions.may_break:
            raise refuse(f"a function's `{name}` is read here", "read it outside the function")
    if isinstance(owner, FunctionType | MethodType) and name in reading.FUNCTION_NAMES:
        function = owner.__func__ if type(owner) is MethodType else owner
        if isinstance(wrapper := session().inputs.read_member(function, name), Wrapper):
            return getattr(wrapper, name, getattr(owner, name))
    if isinstance(owner, super | PooledSuper):
        receiver, cls = owner.__self__, owner.__self_class__  # type: ignore[union-attr]
        found = class_attribute(cls, name, after=owner.__thisclass__)  # type: ignore[union-attr]
        if isinstance(found, _IN_PYTHON) or (found is not UNBOUND and not _is_built_in(found)):
            return _bind(found, name, NOTHING if receiver is cls else receiver, cls)
        if isinstance(owner, PooledSuper):
            return _nothing if found is object.__init__ else receiver.give_up()
    elif isinstance(owner, type) and _may_be_patched(owner):
        return _attribute_of_class(owner, name)
    elif (
        is_modelled(type(owner)) and not isinstance(owner, type) and structures.is_container(owner)
    ):
        return _instance_attribute(owner, name)
    elif is_users(type(owner)) and is_static(owner):
        return _constant_attribute(owner, name)
    elif structures.is_container(owner):
        structures.own_attribute(owner, name, None)
    return getattr(owner, name)


def _attribute_of_class(cls: type, name: str) -> Any:
    classes = session().classes
    if name in FIELDS:
        classes.watch_field(cls, name)
    elif name == "__dict__":
        classes.watch_names(cls)
        if mutable := list(classes.unguarded(cls, vars(cls))):
            if current().decisions.may_break:
                message = f"`vars({cls.__name__})` holds `{mutable[0]}`, which may change"
                raise refuse(message, "read the attributes by name")
            return current().born({**vars(cls), **{n: class_attribute(cls, n) for n in mutable}})
    elif name == "__annotations__":
        classes.watch_annotations(cls)
    elif (found := class_attribute(cls, name)) is not UNBOUND:
        return _bind(found, name, NOTHING, cls)
    elif is_users(type(cls)) and (found := class_attribute(type(cls), name)) is not UNBOUND:
        return _bind(found, name, cls, type(cls))
    return getattr(cls, name)


def _constant_attribute(owner: Any, name: str) -> Any:
    """A member of an enum is a constant, but what it holds may change."""
    found, held = declared(type(owner), name), getattr(owner, "__dict__", {})
    if isinstance(found, property | enum.property) and is_users(found.fget):
        return current().call(found.fget, owner)
    if isinstance(found, functools.cached_property) and name not in held:
        raise refuse(f"`.{name}` is computed when it is first read", "read it beforehand")
    own = f"_{name}_" if name in ("name", "value") and found is vars(enum.Enum)[name] else name
    is_data = found is not None and not hasattr(type(found), "__get__")
    if isinstance(owner, enum.Enum) and _may_be_patched(type(owner)):
        spelling = f"{type(owner).__name__}.{owner._name_}.{name}"
        value = session().inputs.root((id(owner), own), GlobalSource(held, own), spelling)
        if value is not UNBOUND:
            return value
    if is_data and name not in held:
        return class_attribute(type(owner), name)
    return getattr(owner, name)


def _traced_attribute(owner: Traced, name: str) -> Any:
    owner.check_live()
    if name == "__class__":
        return owner.python_type
    if not hasattr(owner.python_type, name):
        raise _missing(owner, name)
    if getter := lowerings.ATTRIBUTES.get(name):
        return getter(owner)
    if callable(getattr(owner.python_type, name)):
        return BoundMethod(owner, name)
    raise lowerings.unsupported(f"the attribute `.{name}`", "read it outside the compiled function")


def _loads(hook: Any) -> bool:
    """Whether a module's `__getattr__` may import on demand. Then each call's guards ask it."""
    return type(hook) is FunctionType and not _LOADERS.isdisjoint(hook.__code__.co_names)


def _module_attribute(module: ModuleType, name: str) -> Any:
    inputs = session().inputs
    if name == "__name__":  # Every namespace has it without a fetch.
        inputs.watch(module, name)
    if is_users(module):
        namespace = inputs.namespace(vars(module))
        if (found := Global(namespace, name).get()) is not UNBOUND:
            return found
        if not hasattr(ModuleType, name):
            hook = Global(namespace, "__getattr__").get()
            if type(module) is not ModuleType or _loads(vars(module).get("__getattr__")):
                found = inputs.root((id(module), name), Lookup(module, name), name)
                if found is UNBOUND:
                    raise AttributeError(f"module '{module.__name__}' has no attribute '{name}'")
                return found
            if hook is not UNBOUND:
                return current().call(hook, name)
    try:
        found = getattr(module, name)
    except AttributeError:
        inputs.watch(module, name)
        raise
    is_constant = is_static(found) or origin(found) is Origin.NUMFUSE or lowerings.lookup(found)
    if is_constant and (callable(found) or module.__name__ != "sys"):
        inputs.watch(module, name)
        return found
    source = GlobalSource(vars(module), name) if name in vars(module) else Lookup(module, name)
    return inputs.root((id(module), name), source, name)


def _opaque_attribute(owner: Opaque, name: str) -> Any:
    if name == "astype" and hasattr(type(owner), name):  # An object array that holds numbers.
        return owner.astype
    example, inputs = owner.example, session().inputs
    if library_source.is_readable(owner):
        declared = session().classes.declared(type(example), name)
        if isinstance(declared, property):
            found = library_source.captured_method(declared.fget, (owner,), {})
            if found is not DECLINED:
                return found
        elif not _comes_first(declared):
            if (found := inputs.attribute(inputs.positions[id(owner)], name)) is not UNBOUND:
                return found
            if declared is not None and not hasattr(type(declared), "__get__"):
                return class_attribute(type(example), name)
    if example is not NOTHING and inspect.isroutine(getattr(type(example), name, None)):
        return BoundMethod(owner, name)
    return call_host(f"the attribute .{name}", getattr, (owner, name), {})


def call_readable(owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a method of an opaque object, if its source can be followed, or DECLINED."""
    if not library_source.is_readable(owner):
        return DECLINED
    method = session().classes.declared(type(owner.example), name)
    if isinstance(method, staticmethod | classmethod):
        owners = [type(owner.example)] * isinstance(method, classmethod)
        return library_source.captured_method(method.__func__, (*owners, *args), kwargs)
    return library_source.captured_method(method, (owner, *args), kwargs)


def is_computed(owner: Any, name: str) -> bool:
    """Whether reading this attribute may run the user's code, which could tell a second read."""
    cls = class_of(owner)
    if isinstance(owner, type) or not is_modelled(cls) or not structures.is_container(owner):
        return False
    found = inspect.getattr_static(cls, name, None)
    if _comes_first(found) or special(owner, "__getattribute__"):
        return True
    if structures.own_attribute(owner, name, NOTHING) is not NOTHING:
        return False
    is_descriptor = is_users(type(found)) and hasattr(type(found), "__get__")
    return is_descriptor or bool(special(owner, "__getattr__"))


def _instance_attribute(owner: Any, name: str) -> Any:
    if method := special(owner, "__getattribute__"):
        return _or_fallback(owner, name, functools.partial(current().call, method, name))
    return _load(owner, name, lambda: _or_fallback(owner, name, lambda: _from_class(owner, name)))


def load_attribute(owner: Any, name: str) -> Any:
    """As `object.__getattribute__`."""
    if type(owner) is PooledObject:
        owner.give_up()
    is_plain = is_modelled(type(owner)) and structures.is_container(owner)
    if not is_plain or isinstance(owner, Standin) or type(name) is not str:
        return DECLINED
    return _load(owner, name, lambda: _from_class(owner, name))


def own_attribute(owner: Any, name: str) -> Any:
    """UNBOUND if it has none of this name."""
    if type(owner) is PooledObject:
        return owner.load(name)
    return structures.own_attribute(owner, name, UNBOUND)


def _load(owner: Any, name: str, otherwise: Callable[[], Any]) -> Any:
    own = own_attribute(owner, name)
    if isinstance(own, Choice) and any(option is UNBOUND for option in own.options):
        return for_each_option(own, lambda held: held, otherwise)
    if own is not UNBOUND and not _comes_first(declared(class_of(owner), name)):
        return own
    return otherwise()


def _comes_first(found: Any) -> bool:
    """Whether it is a data descriptor, which hides the instance's own attribute of its name."""
    is_data = inspect.isdatadescriptor(found) and hasattr(type(found), "__get__")
    return is_data and not isinstance(found, MemberDescriptorType)


def _from_class(owner: Any, name: str) -> Any:
    if (found := class_attribute(class_of(owner), name)) is UNBOUND:
        raise _missing(owner, name)
    return _bind(found, name, owner, class_of(owner))


def _or_fallback(owner: Any, name: str, get: Callable[[], Any]) -> Any:
    try:
        return get()
    except AttributeError:
        if is_covered(owner) and isinstance(owner, dict):  # As in SciPy's results.
            if name not in structures.read_whole(owner):
                raise AttributeError(name) from None
            return owner[name]
        if fallback := special(owner, "__getattr__"):
            return current().call(fallback, name)
        raise


def set_attribute(owner: Any, name: str, value: Any = UNBOUND) -> None:
    """Without a value, delete the attribute."""
    trace, values = session(), () if value is UNBOUND else (value,)
    change = setattr if values else delattr
    if type(owner) is not PooledObject:
        _hide_insides(owner, name)
    if isinstance(owner, Traced):
        if not values or name not in lowerings.SETTERS:
            raise lowerings.unsupported(f"assigning to `.{name}`", "make a new array instead")
        lowerings.SETTERS[name](owner, value)
    elif isinstance(owner, ModuleType | type) and is_users(owner) and trace.birth(owner) < 0:
        slot = Global(
            trace.inputs.namespace(owner if isinstance(owner, type) else vars(owner)), name
        )
        slot.get()
        trace.assign(slot, value)
    elif isinstance(owner, type) and trace.birth(owner) >= 0:
        raise refuse(f"this changes `{owner.__name__}`, a class made here", "use an instance")
    elif isinstance(owner, FunctionType) and is_users(owner):
        before_change(vars(owner))
        change(owner, name, *values)
    elif owner is None:
        raise _missing(owner, name)
    elif not structures.is_container(owner) and trace.birth(owner) < 0:
        call_host(f"assigning to .{name}", change, (owner, name, *values), {}, None)
    elif method := special(owner, f"__{change.__name__}__"):
        trace.call(method, name, *values)
    else:
        store_attribute(owner, name, *values)


def store_attribute(owner: Any, name: str, *values: Any) -> None:
    """As `object.__setattr__`, or with no value `object.__delattr__`."""
    found = declared(cls := class_of(owner), name)
    if type(owner) is PooledObject and not (isinstance(found, property) and found.fset and values):
        is_slot = isinstance(found, MemberDescriptorType)
        if not values or not (is_slot or (cls.__dictoffset__ and not hasattr(found, "__set__"))):
            owner.give_up()
        return owner.store(name, *values)
    if current().scope.parent and values and current().birth(owner) >= 0:
        linked = values[0].options if isinstance(values[0], Choice) else values
        if any(class_of(other) is cls for other in linked):
            need = refuse(f"this links one `{cls.__name__}` to another", "use arrays of indexes")
            representations.to_pooled(owner, need)
    if name == "__dict__" and values and not current().decisions.may_break:
        _require_new(name, *values)
        before_change(owner)  # Its attributes are written back, into the dict that it had.
    elif name in ("__class__", "__dict__"):
        _require_new(name, owner, *values if name == "__dict__" else ())
    if isinstance(found, property) and (found.fset if values else found.fdel):
        found = class_attribute(cls, name)
        current().call(found.fset if values else found.fdel, owner, *values)
    elif found is not None and special(found, "__set__" if values else "__delete__"):
        descriptor = class_attribute(type(owner), name)
        call_special(descriptor, "__set__" if values else "__delete__", owner, *values)
    else:
        before_change(owner, name)
        is_plain = found is None or not hasattr(type(found), "__set__")
        if not values or not (is_plain or isinstance(found, MemberDescriptorType)):
            structures.read_whole(owner)
        elif partial := current().partial.get(id(owner)):
            partial.before_store(name)
        (object.__setattr__ if values else object.__delattr__)(owner, name, *values)


def _require_new(name: str, *items: Any) -> None:
    """Edits cannot replace an object's class or dict, and a join cannot undo that."""
    if any(current().birth(item) < current().scope.start for item in items):
        raise refuse(f"this assigns to `.{name}`", "make a new object instead")


def instantiate(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    trace = session()
    if issubclass(cls, enum.Enum):
        return cls(*args, **kwargs)
    if special(cls, "__call__"):
        raise refuse(f"the metaclass of `{cls.__name__}` makes its instances", "make it outside")
    if declared(cls, "__del__"):  # It would run for a stand-in.
        return call_host(cls.__qualname__, cls, args, kwargs)
    trace.watch(cls)
    maker, _ = declared(cls, "__new__"), declared(cls, "__init__")
    site = representations.object_site(cls)
    if isinstance(pool := trace.decisions.representations.get(site), representations.Pooled):
        if pool.cls is not cls or cls.__new__ is not object.__new__:
            raise pool.give_up(pool.need)
        if any(is_users(declared(cls, name)) for name in _INTERCEPTORS):
            raise pool.give_up(pool.need)
        with ObjectPool.of(pool).making() as pooled:
            _initialise(pooled, cls, args, kwargs)
        return pooled
    if isinstance(maker, staticmethod) and is_users(maker.__func__) and not hasattr(cls, "_fields"):
        made = trace.call(class_attribute(cls, "__new__").__func__, cls, *args, **kwargs)
    elif cls.__new__ is object.__new__:
        made = cls.__new__(cls)
    elif hasattr(cls, "_fields"):
        given = (*cls._fields[: len(args)], *kwargs)
        missing = [name for name in getattr(cls, "_field_defaults", ()) if name not in given]
        defaults = _defaults(cls, cls.__new__) if missing else {}
        made = cls.__new__(
            cls, *args, **kwargs, **{n: defaults[n] for n in missing if n in defaults}
        )
    else:
        reading.read_all((args, kwargs))
        made = cls.__new__(cls, *args, **kwargs)
    if not isinstance(made, cls):
        return made
    if not structures.is_container(made) and not isinstance(made, BaseException):
        return call_host(cls.__qualname__, cls, args, kwargs)
    trace.born(made)
    if cls.__new__ is object.__new__:
        trace.origins[id(made)] = frozenset([site])
    _initialise(made, cls, args, kwargs)
    return made


def _initialise(made: Any, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if is_generated(cls.__init__):
        initialise_dataclass(made, cls.__init__, args, kwargs)
    elif cls.__init__ is not object.__init__:
        call_special(made, "__init__", *args, **kwargs)
    elif cls.__new__ is object.__new__ and (args or kwargs):
        raise TypeError(f"{cls.__name__}() takes no arguments")


def _defaults(cls: type, function: FunctionType) -> dict[str, Any]:
    """By name, the defaults of a constructor that has no source, as each call finds them."""
    positional, named = function.__defaults__, function.__kwdefaults__
    if _may_be_patched(cls):
        positional, named = (
            session().inputs.root((id(function), name), Lookup(function, name), cls.__name__)
            for name in ("__defaults__", "__kwdefaults__")
        )
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    found = dict(zip(names[::-1], (positional or ())[::-1], strict=False))
    return found if named is None else found | structures.read_whole(named)


def initialise_dataclass(
    made: Any, init: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """The `__init__` that `dataclasses` writes has no source, but may call the user's code."""
    call, given = current().call, inspect.signature(init).bind(made, *args, **kwargs).arguments
    cls = class_of(made)
    fields = dataclasses.fields(cls)
    parameters = list(inspect.signature(init).parameters)[1:]
    # A class that is defined while capturing may inherit the constructor of an older one.
    maker = next((base for base in cls.__mro__ if vars(base).get("__init__") is init), cls)
    defaults = {} if all(name in given for name in parameters) else _defaults(maker, init)
    for field in fields:
        if field.name in given:
            value = given[field.name]
        elif field.default_factory is not dataclasses.MISSING:
            value = call(field.default_factory)
        elif field.name in defaults:
            value = defaults[field.name]
        elif (value := field.default) is dataclasses.MISSING:
            continue
        elif _may_be_patched(maker) and not is_static(value):
            value = session().inputs.root(id(field), Lookup(field, "default"), field.name)
        store_attribute(made, field.name, value)
    if "__post_init__" in init.__code__.co_names and (finish := special(made, "__post_init__")):
        extra = [name for name in parameters if name not in {field.name for field in fields}]
        call(finish, *(given[name] if name in given else defaults[name] for name in extra))
