"""The passes that give vectors to loops which cannot be kernels, in their order."""

from __future__ import annotations

from functools import partial

from numfuse.loops.ir.program import Program
from numfuse.loops.passes.lanes.counters import drop_counter_checks
from numfuse.loops.passes.lanes.privatisation import privatise
from numfuse.loops.passes.lanes.vectorisation import vectorise
from numfuse.passes.runner import Pass


def lane_passes(vector_bytes: int, fast_math: bool) -> list[Pass[Program]]:
    return [
        ("drop_counter_checks", drop_counter_checks),
        ("privatise", partial(privatise, fast_math=fast_math)),
        ("vectorise", partial(vectorise, vector_bytes=vector_bytes, fast_math=fast_math)),
    ]
