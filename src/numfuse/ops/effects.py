"""Operations that raise, or that call back into Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from typing import ClassVar

from numfuse.ir.graph import Effect, Primitive, primitive
from numfuse.ir.types import BOOL_SCALAR, Array, ArrayType, require


@primitive
class Check(Primitive):
    """Raises unless its first operand is true. The other operands are details for the error.

    Later nodes rely on a check without using it, as a view relies on its bounds. So a node may
    move to a later place freely, but to an earlier one only together with the checks before it.
    """

    effect: ClassVar[Effect] = Effect.CHECK

    kind: type[BaseException]
    message: str  # With a `{}` for each detail, unless `build` makes the error.
    build: Callable[..., BaseException] | None = field(default=None, repr=False)

    def infer(self, holds: ArrayType, *details: ArrayType) -> tuple[()]:
        require(holds == BOOL_SCALAR, "a check needs a bool scalar")
        return ()

    def error(self, *details: Array) -> BaseException:
        if self.build:
            return self.build(*details)
        return self.kind(self.message.format(*details) if details else self.message)

    def reference(self, holds: Array, *details: Array) -> tuple[()]:
        if not holds:
            raise self.error(*details)
        return ()


@primitive
class HostCall(Primitive):
    """Calls `function` with an array for each operand, which it may keep but not write.

    It returns an array of exactly the declared type for each result, or raises. A size that only
    the call knows is an earlier result, `dims.result(k)` in `types`.
    """

    effect: ClassVar[Effect] = Effect.ORDERED

    name: str
    function: Callable[..., Sequence[Array]] = field(repr=False)
    types: tuple[ArrayType, ...] = field(repr=False)

    def infer(self, *operands: ArrayType) -> tuple[ArrayType, ...]:
        return self.types

    def reference(self, *operands: Array) -> Sequence[Array]:
        return self.function(*operands)
