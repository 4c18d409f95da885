"""Time tiling: runs many passes of a loop on a few rows, while those are in the cache.

    for t in range(steps):
        u[1:-1] = (u[:-2] + u[2:]) / 2

reads all of `u` from memory in each pass. Instead a *front* moves along the rows, and runs a round
of passes there, each lagging behind the last by the skew (see `skewing.py`). Each thread has a
*band* of rows. It cannot finish those near the edges, which wait for its neighbours, so a second
phase fills in a triangle at each edge:

    pass 3    2 2 2 1 1 1 1 2 2 2 2 2 2 1 1 1 1 2 2 2
    pass 2    2 2 1 1 1 1 1 1 2 2 2 2 1 1 1 1 1 1 2 2
    pass 1    2 1 1 1 1 1 1 1 1 2 2 1 1 1 1 1 1 1 1 2
    pass 0    1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1

Each element is computed once, where the loop would store it, and from the same operands. If the
passes never mix rows, the skew is 0 and there is no second phase.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import values_in
from numfuse.ir.shapes import at_most, ceiling
from numfuse.ir.sizes import follow_inputs, guess
from numfuse.loops.ir.expressions import (
    Expression,
    Scalar,
    Slot,
    combined,
    loads_in,
    ordered,
    symbols_in,
)
from numfuse.loops.ir.kept import ALWAYS
from numfuse.loops.ir.program import Assign, Block, Branch, Program, Repeat, Step, Swap, Tiles
from numfuse.loops.ir.tiles import Reordered, counter, cut, is_less, named, plain_loop, tile_step
from numfuse.loops.passes.dependence import defined_in
from numfuse.loops.passes.rewriting import attempt, require, rewrite_steps
from numfuse.loops.passes.tiling.rounds import Rounds, copies_of, hoisted_reserves
from numfuse.loops.passes.tiling.skewing import Part, Skewing

_FRONT_BYTES = 32 << 10  # What one pass touches at a front stays in the level 1 cache,
_ROUND_BYTES = 768 << 10  # and what all passes do in level 2.
_SMALLEST_STENCIL = 1 << 20  # In bytes. A smaller one is in the cache anyway.
_FEWEST_PASSES = 4  # Of a round. With wide rows, they stay in level 3.
_MOST_ROUND_WORK = 1 << 30  # Ctrl-C waits for a round.
_BANDS = 4  # For each thread, if there are rows enough.
_LINE_BYTES = 64


def tile_passes(program: Program, threads: int) -> Program:
    def rule(step: Step, is_in_loop: bool) -> list[Step] | None:
        if isinstance(step, Tiles | Reordered):
            return [step]
        return attempt("time tiling", step, lambda loop: _Tiler(loop, threads).steps())

    return rewrite_steps(program, rule)


def _usual_path(loop: Repeat) -> tuple[Repeat, list[Expression]]:
    """The loop without the scalar loops that replace kernels on short axes, and when they do."""
    steps: list[Step] = []
    conditions = []
    for step in loop.body.steps:
        match step:
            case Branch(condition, (Block([Repeat(is_indivisible=True)]), usual), ()) if (
                not loads_in([condition])
                and defined_in(loop).isdisjoint(symbols_in(ordered([condition])))
            ):
                steps += usual.steps
                conditions.append(condition)
            case _:
                steps.append(step)
    return replace(loop, body=Block(steps, loop.body.scalars)), conditions


class _Tiler:
    def __init__(self, loop: Repeat, threads: int) -> None:
        require(not at_most(loop.count, _FEWEST_PASSES - 1), "it is short")
        self.whole, self.threads = loop, threads
        self.loop, self.exceptions = _usual_path(loop)
        self.plan = plan = Skewing(self.loop)
        self.work = sum(nest.work for part in plan.parts for nest in part.kernel.nests)
        # Rows that are single elements move by whole lines, so that vectors stay aligned.
        written = (at for part in plan.parts for at in part.places if at.slot in plan.written)
        thin = (at.slot for at in written if plan.row_axis(at.slot) == len(at.shape) - 1)
        self.grain = max((_LINE_BYTES // slot.dtype.itemsize for slot in thin), default=1)
        self.skew = -(-plan.skew // self.grain) * self.grain
        self.lag = max(part.lag for part in plan.parts)
        self.mixes_rows = bool(self.skew or self.lag)

    def _row_bytes(self) -> Dim:
        """Of all the arrays that one pass leaves for the next to touch again."""
        sizes: dict[Slot, Dim] = {}
        for part in sorted(self.plan.parts, key=lambda at: guess(at.kernel.nests[0].work)):
            for place in part.places if part.axis is not None else ():
                row = dims.axis(part.axis or 0)
                moving = [set(dims.symbols(row)) & set(dims.symbols(at)) for at in place.index]
                if any(moving) and self.plan.varying.isdisjoint(values_in(place.index)):
                    others = (size for size, at in zip(place.shape, moving, strict=True) if not at)
                    sizes[place.slot] = dims.product(others) * place.slot.dtype.itemsize
        return dims.maximum(sum(sizes.values()), 1)

    def steps(self) -> list[Step]:
        loop, rows, grain, row_bytes = self.loop, self.plan.rows, self.grain, self._row_bytes()
        # Each thread's band is at least twice as wide as a triangle.
        reach = 4 * (self.skew * _FEWEST_PASSES + self.lag + grain)
        smallest = _SMALLEST_STENCIL if self.mixes_rows else 2 * _FRONT_BYTES
        spare = dims.minimum(rows * row_bytes - smallest, rows - self.threads * reach)
        require(not isinstance(spare, int) or spare >= 0, "its arrays are small")
        require(follow_inputs([spare]), "its arrays may be small")
        ahead: list[Step] = []
        row_bytes = named(row_bytes, 1, None, ahead)
        width = named(grain * dims.maximum(_FRONT_BYTES // (grain * row_bytes), 1), 1, None, ahead)
        most = _MOST_ROUND_WORK // dims.maximum(self.work, 1)
        if self.skew:
            room = (rows // (4 * self.threads) - self.lag - grain) // self.skew
            most = dims.minimum(dims.minimum(most, room), _ROUND_BYTES // self.skew // row_bytes)
        most = named(dims.maximum(most, _FEWEST_PASSES), 1, None, ahead)
        count = named(dims.maximum((loop.count - 1) // most + 1, 1), 1, None, ahead)
        length = named(dims.maximum((loop.count - 1) // count + 1, 1), 1, None, ahead)
        triangle = 2 * (self.skew * length + self.lag + grain)
        each = dims.minimum(rows // (self.threads * dims.maximum(4 * triangle, width)), _BANDS)
        bands = self.threads * dims.maximum(each, 1) if self.threads > 1 else 1
        tiled = self._rounds(length, named(bands, 1, None, ahead), width)
        if isinstance(spare, int) and not self.exceptions:
            return [*ahead, tiled]
        versions = (replace(at, results=copies_of(loop.results)) for at in (self.whole, tiled))
        plain, large = (Block([at], list(map(Scalar, at.results))) for at in versions)
        large.steps[:0] = ahead
        either = functools.partial(combined, "bitwise_or")
        return [
            Branch(
                functools.reduce(either, self.exceptions, is_less(spare, 0)),
                (plain, large),
                loop.results,
            )
        ]

    def _rounds(self, length: Dim, bands: Dim, width: Dim) -> Repeat:
        rounds, phase = Rounds(self.loop, length), counter(2)
        assigns = [step for step in self.plan.steps if isinstance(step, Assign)]
        goes_on = ALWAYS if self.loop.runs_through else rounds.rehearse(assigns)
        second = phase.dim if self.mixes_rows else 0
        count = bands + (0 if self.plan.wraps else second)
        band = counter(count)
        body = self._band(rounds, band.dim, bands, second, width)
        steps: list[Step] = [tile_step(band, count, body, rounds.passes * self.work)]
        if self.mixes_rows:
            steps = [plain_loop(phase, 2, steps)]
        scalars = [step for step in self.plan.steps if not isinstance(step, Part)]
        advance = rounds.repeat(counter(rounds.passes), rounds.passes, scalars)
        steps += [advance] if self.loop.carried or self.plan.turns > 1 else []
        return rounds.loop(
            [*hoisted_reserves(self.loop), *steps], [goes_on, *map(Scalar, advance.results)]
        )

    def _band(self, rounds: Rounds, band: Dim, bands: Dim, second: Dim, width: Dim) -> list[Step]:
        """A pass that lags by `lag` does row `x` when the front is at `x + lag`."""
        plan, grain, steps = self.plan, self.grain, list[Step]()
        edges = (grain * (at * ceiling(plan.rows, grain) // bands) for at in (band, band + 1))
        left, right = (named(dims.minimum(at, plan.rows), 0, None, steps) for at in edges)
        base = 2 * (self.skew * (rounds.passes - 1) + self.lag)
        count = named(ceiling(right - left + second * (base - right + left), width), 0, None, steps)
        front, number = counter(count), counter(rounds.passes)
        position, passes = left + front.dim * width, list[Step]()
        laps = 1 + second * (1 - dims.minimum(band, 1)) if plan.wraps else 1
        for lag, group in itertools.groupby(plan.steps, lambda at: getattr(at, "lag", None)):
            if lag is None:
                passes += (step for step in group if not isinstance(step, Part))
                continue
            lag += self.skew * number.dim
            low = dims.maximum(position, left + 2 * lag * (1 - second)) - lag
            high = dims.minimum(position + width, right + second * (left + 2 * lag - right)) - lag
            lap, inner = counter(laps), list[Step]()
            shift = lap.dim * plan.rows if plan.wraps else 0
            low, high = (named(at + shift, None, None, inner) for at in (low, high))
            inner += _between([at for at in group if isinstance(at, Part)], low, high)
            passes += [plain_loop(lap, laps, inner)] if plan.wraps else inner
        body: list[Step] = [rounds.repeat(number, rounds.passes, passes)]
        if plan.turns > 1:  # The next front finds each array where this one did.
            rest = -rounds.passes % plan.turns
            swaps = [step for step in plan.steps if isinstance(step, Swap)]
            body.append(plain_loop(counter(rest), rest, swaps))
        return [*steps, plain_loop(front, count, body)]


def _between(parts: Sequence[Part], low: Dim, high: Dim) -> Iterator[Step]:
    """What these parts do on the rows from `low` up to `high`."""
    ranges: dict[tuple[Dim, Dim], tuple[Dim, Dim]] = {}
    for part in parts:
        if part.axis is None:
            is_inside = is_less(0, dims.minimum(part.start + 1 - low, high - part.start))
            yield Branch(is_inside, (Block([part.kernel]), Block()))
            continue
        start, size = key = part.start, part.kernel.nests[0].sizes[part.axis]
        if key not in ranges:
            steps: list[Step] = []
            skip = named(dims.maximum(low - start, 0), 0, None, steps)
            length = dims.maximum(dims.minimum(high - start, size) - skip, 0)
            ranges[key] = skip, named(length, 0, size, steps)
            yield from steps
        yield cut(part.kernel, {part.axis: ranges[key]})
