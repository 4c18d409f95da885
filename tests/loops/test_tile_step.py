"""The parallel tile step, on bodies that no pass of the compiler's has chosen."""

import functools

import numpy as np
import pytest
from harness import check

from numfuse.backends.codegen.tile_planning import plan_tiles
from numfuse.backends.cpu.backend import CPU
from numfuse.loops import pipeline
from numfuse.loops.ir.program import Reduction, Repeat, private_slots, program_users
from numfuse.loops.ir.tiles import tile_step
from numfuse.loops.passes.rewriting import rewrite_steps


class Tiled(CPU):
    """Makes each outermost loop a tile step, which adds into all that it passes on."""

    def __init__(self, shape, work):
        super().__init__()
        self.shape, self.work = shape, work

    def _tile(self, program):
        def rule(loop, is_in_loop):
            if not isinstance(loop, Repeat):
                return None
            private = private_slots(loop, program_users(program))
            sums = [Reduction(slot, self.shape, "add") for slot in loop.slots]
            return [tile_step(loop.index, loop.count, loop.body.steps, self.work, private, sums)]

        return rewrite_steps(program, rule)

    def _lower(self, graph):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pipeline, "PASSES", [*pipeline.PASSES[:4], ("tile", self._tile)])
            planning = functools.partial(plan_tiles, target=self.target)
            return pipeline.lower(graph, [("plan_tiles", planning)])


def whole_numbers(*shape):
    return np.random.default_rng(0).integers(-3, 4, shape).astype(float)


def projected(blocks, weights):
    total = np.ones((41, 50))
    for i in range(len(blocks)):
        centred = blocks[i] - blocks[i].max(axis=1, keepdims=True)
        total[1:] += np.sort(centred - centred.min(axis=1, keepdims=True)) @ weights
    return total


def counted(keys):
    counts = np.ones(7)
    for i in range(len(keys)):
        for j in range(keys.shape[1]):
            counts[keys[i, j]] += 1
    return counts


@pytest.mark.parametrize("work", [pytest.param(1, marks=pytest.mark.thorough), 1 << 30])
def test_tiles_have_their_own_temporaries_and_partials(work):
    arguments = whole_numbers(9, 40, 64), whole_numbers(64, 50)
    fast = check(projected, *arguments, backends=[Tiled((41, 50), work)], exact=True)
    text = fast.lower(*arguments).as_text("loops")
    assert "tiles" in text and "private" in text and "matmul" in text


@pytest.mark.parametrize("work", [pytest.param(1, marks=pytest.mark.thorough), 1 << 30])
def test_a_check_in_a_tile_raises(work):
    keys, backend = whole_numbers(30, 100).astype(int), Tiled((7,), work)
    fast = check(counted, keys, backends=[backend], exact=True)
    assert "reducing" in fast.lower(keys).as_text("loops")
    keys[17, 3] = 9
    with pytest.raises(IndexError):
        fast(keys)
