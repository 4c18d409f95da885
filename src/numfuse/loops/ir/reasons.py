"""Why the compiler stored a value, copied an array or kept two kernels apart, in a user's words."""

from __future__ import annotations

import enum


class StoreReason(enum.Enum):
    """Why a value is written to memory, rather than computed where it is read."""

    RESULT = "it is returned, or passed on by a loop or branch"
    REDUCTION = "a reduction has to finish before it is read"
    SCAN = "each element of a running total waits for the one before"
    ASSIGNMENT = "it is an assignment to an array"
    JOIN = "the parts of a joined array are put side by side"
    IN_MEMORY = "a matrix product, a loop or a branch reads it from memory"
    REPEATED = "its reader broadcasts or gathers it, and would compute each element many times"
    SHARED = "it is read in several places, and costs too much to compute again"
    RESHAPED = "reading it through a reshape would take a division for each element"
    TOO_LARGE = "the fused expression would be too large"
    OVERWRITTEN = "the array that it views is overwritten before it is read"
    RELEASES = "fusing it would keep several large arrays in memory while others are made"
    # These make a second array of what is already in memory.
    STILL_NEEDED = "the array is assigned to, and its old contents are still needed"
    OVERLAP = "the assignment reads elements that it overwrites"
    SNAPSHOT = "only what changes may be stored to the argument, so a copy is kept to compare with"
    CHANGES = "the argument was worked on in other memory, and gets the elements that changed"
    OWN_MEMORY = "a result, or what a loop or branch changes, needs memory of its own"
    CONTIGUOUS = "a product, a library routine or a host call needs it as one whole array"
    PACKED = "the argument is strided, and is read often enough to repay a dense copy"
    STRIDED = "the argument is strided, and this array was made in other memory or is needed there"
    FROM_PYTHON = "the result of a host call is taken over from Python"


class Apart(enum.Enum):
    """Why a kernel did not take in a later one that reads what it writes."""

    SHAPES = "the two loops have different leading axes"
    TOTAL = "one of the two reduces or runs in order along the leading axis"
    NEIGHBOURS = "one reads rows other than the one that the other has just written"
    FEW_ROWS = "there are too few rows to share among threads"
    WAITS = "the second needs a number that is known only when the first has ended"
    FULL = "the first already holds as many loops as a kernel may"
    SEVERAL = "the second needs several kernels, and can join only the last"
