"""Text that is made only where it is needed, so that it costs nothing until it is printed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numfuse.ir.graph import Region, Value
from numfuse.tracing import containers
from numfuse.tracing.concrete import concrete
from numfuse.tracing.host import call_host, itself
from numfuse.tracing.recipes import Recipe, Run
from numfuse.tracing.templates import Template
from numfuse.tracing.trace import current
from numfuse.tracing.tracers import Opaque


def _may_change(item: Any) -> bool:
    return type(item) is Opaque and not isinstance(item.example, str)


class Deferred(Opaque):
    """The result of a call without effects, on its arguments as they were when it was reached."""

    is_certain = True

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], example: Any) -> None:
        if any(map(_may_change, containers.nested(tuple(args)))) and not current().plan.strict:
            function, args = itself, [call_host("formatting", function, args, {}, example)]
        self.template = Template()
        self.arguments = self.template.of(tuple(args))
        self.function = function
        self._made: dict[Region, Value] = {}
        super().__init__(None, example)  # type: ignore[arg-type]

    def concrete(self, use: str) -> Any:
        arrays = [concrete(value, use, self) for value in self.template.values]
        return self.function(*self.arguments(Run(arrays)))

    @property
    def value(self) -> Value:
        if (scope := self.trace.scope) not in self._made:
            with self.trace.attempts.suspended():
                self._made[scope] = call_host("formatting", itself, (self,), {}, self.example).value
        return self._made[scope]

    def recipe(self, template: Template) -> Recipe:
        self.check_live()
        operands = list(map(template.operand, self.template.values))
        function, arguments = self.function, self.arguments
        return lambda run: function(*arguments(Run([operand(run) for operand in operands])))
