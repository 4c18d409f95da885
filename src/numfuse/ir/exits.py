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


class Progress(NamedTuple):
    """How far a call got. With no `restore` it finished, and the arrays are its results."""

    restore: Restore | None
    arrays: Sequence[Array]


def note_progress(error: BaseException, progress: Progress) -> None:
    vars(error)[_ATTRIBUTE] = progress


def take_progress(error: BaseException) -> Progress | None:
    progress: Progress | None = vars(error).pop(_ATTRIBUTE, None)
    return progress
