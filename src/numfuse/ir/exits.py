"""What a call that ends midway leaves behind.

A graph computes values, and the caller's arrays and objects get theirs when it returns. So each
place where a call can end early, an *exit*, also takes the values that the caller would see at that
moment. These are its *frame state*, as at a deoptimisation point of a JIT compiler. In

    x[:] = 5
    trainer.steps += 1
    return x[at]

the check of `at` has two more operands, the filled `x` and the new `steps`. Nothing is done with
them while the check holds, but they are alive, so no pass can overwrite or reorder what they need.
If it fails, the back end notes them on the exception, and the caller's side stores them.
An exported function has no such side, so its frame states say in `Stores` where the values go.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from numfuse.ir.types import Array

# Stores the values of a frame state, given those and the call's inputs.
Restore: TypeAlias = Callable[[Sequence[Array], Sequence[Any]], None]
_ATTRIBUTE = "_nf_progress"


@dataclass(frozen=True)
class FrameState:
    """The last `count` operands of an exit. With no `restore`, they are only to be left intact."""

    restore: Restore | None
    count: int
    # The last few may be what the parameters at these positions held when the call began. A back
    # end that has worked on a copy adds them, so that only what it has changed is stored.
    originals: tuple[int, ...] = ()

    def progress(self, values: Sequence[Array]) -> Progress:
        own = len(values) - len(self.originals)
        originals = tuple(zip(self.originals, values[own:], strict=True))
        return Progress(self.restore, values[:own], originals)


@dataclass(frozen=True)
class Contents:
    """Which value of a frame state holds what one array has in it.

    After `y = x if c else z; y += 1`, the contents of `x` are the new `y` if `c`, else its own.
    """

    own: int
    twins: tuple[tuple[int, int], ...] = ()  # A flag and a value. The first true flag wins.

    def among(self, values: Sequence[Array]) -> Array:
        return values[next((value for flag, value in self.twins if values[flag]), self.own)]


@dataclass(frozen=True)
class Stores:
    """A `Restore` that is plain data, which native code can follow. Its inputs are the graph's."""

    arrays: tuple[tuple[int, Contents], ...]  # By the parameter's position.

    def __call__(self, values: Sequence[Array], inputs: Sequence[Any]) -> None:
        moves = [(inputs[at], contents.among(values).copy()) for at, contents in self.arrays]
        for home, new in moves:
            home[...] = new


class Progress(NamedTuple):
    """How far a call got. With no `restore` it finished, and the arrays are its results."""

    restore: Restore | None
    arrays: Sequence[Array]
    originals: Sequence[tuple[int, Array]] = ()  # See `FrameState`.


def note_progress(error: BaseException, progress: Progress) -> None:
    vars(error)[_ATTRIBUTE] = progress


def take_progress(error: BaseException) -> Progress | None:
    progress: Progress | None = vars(error).pop(_ATTRIBUTE, None)
    return progress
