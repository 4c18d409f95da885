"""`custom_jvp` and `custom_vjp`: functions that bring their own derivatives."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from numfuse.api.differentiated import constants
from numfuse.api.leaves import Numbers, describe, function_name, matching, settled, type_error
from numfuse.dispatch.options import positional_names
from numfuse.frontend.containers import trees
from numfuse.frontend.containers.substitutes import Substitutes, like
from numfuse.frontend.control.subgraphs import Subgraph
from numfuse.frontend.trace import active, current, refuse
from numfuse.frontend.values.structures import Transparent
from numfuse.frontend.values.tracers import TracedArray
from numfuse.ir.graph import Region, Value, values_in
from numfuse.ir.rewrite import Cloner
from numfuse.ops import build
from numfuse.ops.control import calls
from numfuse.ops.slopes import at_order, order

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


class _Part:
    """Captures the function or one of its rules, which must change nothing."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self.subgraph = Subgraph()
        self._substitutes = Substitutes(self.subgraph)
        self._arrays: list[tuple[TracedArray, Value]] = []
        self.cloner = Cloner()

    def parameter(self, value: Value) -> Value:
        """A parameter like `value`, whose sizes may be earlier parameters."""
        made = self.subgraph.parameter(value, self.cloner.type(value.type))
        self.cloner.keep_bounds(value, made)
        return made

    def argument(self, numbers: Numbers, others: Sequence[Any] | None = None) -> Any:
        """A tree like this one, with a parameter for each of its items."""
        items = [
            like(item, self.parameter(value))
            for item, value in zip(numbers.items, numbers.contents, strict=True)
        ]
        self._arrays += [(one, one.cell.value) for one in items if isinstance(one, TracedArray)]
        tree = numbers.tree if others is None else numbers.build(items, others)
        return self._substitutes.tree(tree, dict(zip(numbers.positions, items, strict=True)))

    def call(self, *args: Any) -> Any:
        return settled(current().call(self._function, *args), "the result")

    def capture(self, body: Callable[[], Sequence[Value]]) -> Region:
        what = f"{function_name(self._function)}, which has or is a custom derivative,"
        self.subgraph.capture(lambda: (body(), None))
        self.subgraph.require_no_changes(what)
        is_written = any(array.cell.value is not value for array, value in self._arrays)
        if is_written or any(self._substitutes.changed_containers()):
            raise refuse(f"{what} changes an argument", "change a copy of it")
        return self.subgraph.region

    def pair(self, result: Any, what: str) -> Iterator[Any]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            name = function_name(self._function)
            raise type_error(f"{name} must return {what}, not {describe(result)}")
        return iter(result)


class _Use:
    """One use of a function with a custom derivative."""

    def __init__(self, function: Any, args: Sequence[Any], fixed: frozenset[int]) -> None:
        self.args = args
        self.free = [at for at in range(len(args)) if at not in fixed]
        self.fixed = [args[at] for at in sorted(fixed)]
        self.inputs = Numbers(settled(tuple(args[at] for at in self.free), "an argument"), "fc")
        part = _Part(function)

        def body() -> list[Value]:
            self.outputs = Numbers(part.call(*self.in_place(part.argument(self.inputs))))
            return self.outputs.contents

        self.body = part.capture(body)
        self.outputs.require_no_objects(function_name(function), part.subgraph)

    def in_place(self, free: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.free, free, strict=True))
        return [given.get(at, item) for at, item in enumerate(self.args)]

    def jvp_rule(self, rule: Any) -> list[Region]:
        part = _Part(rule)

        def body() -> list[Value]:
            primals = part.argument(self.inputs)
            tangents = part.argument(self.inputs, constants(self.inputs))
            found = part.pair(part.call(*self.fixed, primals, tangents), "`(result, tangent)`")
            results = self.outputs.matching(next(found), "result")
            return [*results, *self.outputs.matching(next(found), "tangent")]

        return [part.capture(body)]

    def vjp_rules(self, forward_rule: Any, backward_rule: Any) -> list[Region]:
        forward, backward = _Part(forward_rule), _Part(backward_rule)
        residuals: Numbers
        sizes: list[Value]

        def forward_body() -> list[Value]:
            nonlocal residuals, sizes
            result = forward.call(*self.in_place(forward.argument(self.inputs)))
            found = forward.pair(result, "`(result, residuals)`")
            results = self.outputs.matching(next(found), "result")
            # An axis or a shape that Python knows stays known.
            residuals = Numbers(next(found), only_traced=True)
            mentioned = values_in(size for value in residuals.contents for size in value.shape)
            sizes = [size for size in dict.fromkeys(mentioned) if size.region is current().scope]
            return [*results, *sizes, *residuals.contents]

        def backward_body() -> list[Value]:
            backward.cloner.bind(sizes, list(map(backward.parameter, sizes)))
            given = backward.argument(residuals), backward.argument(self.outputs)
            found = backward.call(*self.fixed, *given)
            if not isinstance(found, tuple | list) or len(found) != len(self.free):
                raise type_error(
                    f"{function_name(backward_rule)} must return a tuple with a cotangent for "
                    f"each of {len(self.free)} arguments"
                )
            values: list[Value] = []
            for at, (argument, cotangent) in enumerate(zip(self.inputs.tree, found, strict=True)):
                positions = Numbers(argument, "fc").positions
                own = self.inputs.contents[len(values) :][: len(positions)]
                if cotangent is None:
                    values += [build.zeros(value.type) for value in own]
                else:
                    structure, types = trees.flatten(argument)[1], [value.type for value in own]
                    values += matching(structure, positions, cotangent, types, f"cotangents[{at}]")
            return values

        return [forward.capture(forward_body), backward.capture(backward_body)]


class _Custom(Transparent):
    """To `jit`, its function and rules are inputs, as those of the user's own object are."""

    def __init__(
        self,
        fun: Callable[..., Any],
        nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
    ) -> None:
        functools.update_wrapper(self, fun, ("__name__", "__qualname__", "__doc__"), ())
        self._function = fun
        self._fixed = frozenset(map(operator.index, nondiff_argnums))
        names, _ = positional_names(fun)
        for name in nondiff_argnames:
            if name not in names:
                raise ValueError(f"{function_name(fun)} has no positional argument `{name}`")
            self._fixed |= {names.index(name)}
        self._rules: tuple[Any, ...] = ()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def _regions(self, call: _Use) -> list[Region]:
        raise NotImplementedError

    def _emit(self, call: _Use, rules: Callable[[], Any], closure: list[Value]) -> Sequence[Value]:
        raise NotImplementedError

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        trace, count = active(), order.get()
        if not trace:
            return self._function(*args, **kwargs)
        if count is None:
            return trace.call(self._function, *args, **kwargs)
        with at_order(0):  # Nothing differentiates the function itself.
            call = _Use(self._function, _positional(self._function, args, kwargs), self._fixed)

        @functools.cache
        def rules() -> list[Region]:
            name = function_name(self._function)
            if not self._rules:
                raise refuse(f"{name} has no derivative yet", "call its `defjvp` or `defvjp`")
            if active() is not trace:
                raise refuse(
                    f"this differentiates a pullback that calls {name}",
                    "call `vjp` inside the function that is differentiated",
                )
            with at_order(max(count - 1, 0)):
                return self._regions(call)

        # A rule is captured now, while what it closes over is as the function saw it. It may call
        # the function, whose rule is then wanted for one derivative fewer.
        early = rules() if count and self._rules else []
        closure = [value for region in early for value in region.free_values()]
        results = self._emit(call, rules, closure)
        return call.outputs.build(list(map(like, call.outputs.items, results)))


def _positional(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    """Rules take every argument by position, those left to their defaults included."""
    if not kwargs and not getattr(function, "__defaults__", None):
        return args
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise type_error(f"{function_name(function)} cannot have keyword-only arguments")
    return bound.args


class custom_jvp(_Custom):
    """A function whose forward-mode rule, which serves reverse mode too, is given by `defjvp`."""

    def defjvp(self, jvp: _Rule) -> _Rule:
        """`jvp(*nondiff_args, primals, tangents)` returns `(result, tangent)`."""
        self._rules = (jvp,)
        return jvp

    def defjvps(self, *jvps: Callable[..., Any] | None) -> None:
        """For each argument, None or `rule(tangent, result, *primals)`: its part of the tangent."""
        if self._fixed:
            raise TypeError("`defjvps` cannot be used with `nondiff_argnums`")
        self._rules = (functools.partial(_summed_jvps, jvps), ...)

    def _regions(self, call: _Use) -> list[Region]:
        rule, *takes_self = self._rules
        return call.jvp_rule(functools.partial(rule, self) if takes_self else rule)

    def _emit(self, call: _Use, rules: Callable[[], Any], closure: list[Value]) -> Sequence[Value]:
        return calls.custom_jvp(call.body, call.inputs.contents, lambda: rules()[0], closure)


def _summed_jvps(
    rules: Sequence[Any], function: Any, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    result = function(*primals)
    leaves, structure = trees.flatten(result)
    parts = [
        structure.leaves_of(current().call(rule, tangent, result, *primals))
        for rule, tangent in zip(rules, tangents, strict=False)
        if rule is not None
    ]
    sums = [functools.reduce(operator.add, terms) for terms in zip(*parts, strict=True)]
    return result, structure.build(sums or [None] * len(leaves))


class custom_vjp(_Custom):
    """A function whose reverse-mode rule is given by `defvjp`."""

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` returns `(result, residuals)`.

        `bwd(*nondiff_args, residuals, cotangent)` returns a tuple with a cotangent, or None, for
        each of the other arguments.
        """
        self._rules = (fwd, bwd)

    def _regions(self, call: _Use) -> list[Region]:
        return call.vjp_rules(*self._rules)

    def _emit(self, call: _Use, rules: Callable[[], Any], closure: list[Value]) -> Sequence[Value]:
        return calls.custom_vjp(call.body, call.inputs.contents, rules, closure)
