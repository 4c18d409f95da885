"""Operations that raise, or that call back into Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from typing import ClassVar

from numfuse.ir.exits import FrameState, Restore
from numfuse.ir.graph import Effect, Primitive, primitive
from numfuse.ir.types import BOOL_SCALAR, Array, ArrayType, require


@primitive
class Exit(Primitive):
    """A place where a call may end early: see `ir.exits`."""

    state: FrameState | None = field(default=None, repr=False, kw_only=True)
    # Whether it keeps no operand either, so that it may be given the program's own memory.
    borrows: bool = field(default=False, repr=False, kw_only=True)


@primitive
class Check(Exit):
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

    @property
    def raises(self) -> type[BaseException]:
        return self.kind


@primitive
class HostCall(Exit):
    """Calls `function` with an array for each operand, which it may keep but not write.

    It returns an array of exactly the declared type for each result, or raises. A size that only
    the call knows is an earlier result, `dims.result(k)` in `types`.
    """

    effect: ClassVar[Effect] = Effect.ORDERED

    name: str
    function: Callable[..., Sequence[Array]] = field(repr=False)
    types: tuple[ArrayType, ...] = field(repr=False)
    # Whether it may keep a number that it is given, or give back one that another call has kept.
    may_remember: bool = field(default=True, repr=False, kw_only=True)

    def infer(self, *operands: ArrayType) -> tuple[ArrayType, ...]:
        return self.types

    def reference(self, *operands: Array) -> Sequence[Array]:
        return self.function(*operands)


@primitive
class Safepoint(Exit):
    """Where Ctrl-C ends a loop: near the start of its body. It lives only if the loop does."""

    is_indivisible: bool = False  # Whether Ctrl-C waits for this loop instead.

    def infer(self, *saved: ArrayType) -> tuple[()]:
        return ()

    def reference(self) -> tuple[()]:
        return ()


@primitive
class Snapshot(Primitive):
    """Its operands are the frame state of the exits that follow, up to the region's end or the next
    snapshot. Only a captured graph has any: see `passes.exits`.
    """

    effect: ClassVar[Effect] = Effect.CHECK

    restore: Restore | None = field(repr=False)
    starts_iteration: bool = field(default=False, repr=False)
    is_indivisible: bool = field(default=False, repr=False)  # Whether Ctrl-C must not see it.

    def infer(self, *saved: ArrayType) -> tuple[()]:
        return ()

    def reference(self, *saved: Array) -> tuple[()]:
        return ()


COLLECTING = "garbage collection"  # The name of a host call that is rare, and has no effect.
# Ends a region in which another check is sure to have failed.
UNREACHABLE = Check(AssertionError, "a check was expected to fail before this one")
