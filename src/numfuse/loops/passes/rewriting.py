"""The traversals that loop passes share, so that a pass holds only its rule.

This pass drops every loop that never runs:

    def drop_empty_loops(program):
        def rule(step, is_in_loop):
            return [] if isinstance(step, Repeat) and step.count == 0 else None

        return rewrite_steps(program, rule)

Both traversals enter branches and loops. They leave alone the blocks that only a failing call runs,
and the body of a loop in lanes.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

from numfuse.loops.ir.lanes import SideBySide
from numfuse.loops.ir.program import Block, Branch, Callback, Program, Repeat, Step, Tiles

_log = logging.getLogger(__name__)


def rewrite_blocks(
    program: Program, rule: Callable[[list[Step]], Iterable[Step]], enters_tiles: bool = True
) -> Program:
    """Replace the steps of each block, innermost first."""
    return replace(program, body=_rewritten(program.body, rule, enters_tiles))


def _rewritten(
    block: Block, rule: Callable[[list[Step]], Iterable[Step]], enters_tiles: bool = True
) -> Block:
    inside = functools.partial(_rewritten, rule=rule, enters_tiles=enters_tiles)
    steps = [
        _with_blocks(step, inside) if enters_tiles or not isinstance(step, Tiles) else step
        for step in block.steps
    ]
    return Block(list(rule(steps)), block.scalars)


def rewrite_steps(program: Program, rule: Callable[[Step, bool], list[Step] | None]) -> Program:
    """Replace single steps, outermost first. Where `rule` gives None, go on inside the step."""

    def visit(block: Block, is_in_loop: bool = False) -> Block:
        steps: list[Step] = []
        for step in block.steps:
            inside = functools.partial(visit, is_in_loop=is_in_loop or isinstance(step, Repeat))
            new = rule(step, is_in_loop)
            steps += [_with_blocks(step, inside)] if new is None else new
        return Block(steps, block.scalars)

    return replace(program, body=visit(program.body))


def _with_blocks(step: Step, visit: Callable[[Block], Block]) -> Step:
    if isinstance(step, Branch):
        return replace(step, sides=(visit(step.sides[0]), visit(step.sides[1])))
    if isinstance(step, Repeat) and not isinstance(step, SideBySide):
        return replace(step, body=visit(step.body))
    return step


def with_cold_blocks(step: Step, rule: Callable[[list[Step]], Iterable[Step]]) -> Step:
    """For a rule that all steps need: apply it inside the blocks that only a failing call runs."""
    if isinstance(step, Callback) and step.fallback:
        step = replace(step, fallback=_rewritten(step.fallback, rule))
    if isinstance(step, Callback | Repeat) and step.exit and step.exit.block.steps:
        step = replace(step, exit=replace(step.exit, block=_rewritten(step.exit.block, rule)))
    return step


class Unsuitable(Exception):
    """A loop cannot be rewritten, and stays as it is. The message says why."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsuitable(otherwise)


def attempt(name: str, step: Step, rewrite: Callable[[Repeat], list[Step]]) -> list[Step] | None:
    """What replaces a step, if it is a suitable loop. The fate of each loop is logged."""
    if not isinstance(step, Repeat) or step.is_indivisible or isinstance(step, Tiles):
        return None
    where = step.origin and step.origin.location
    try:
        steps = rewrite(step)
    except Unsuitable as reason:
        _log.debug("no %s of the loop at %s: %s", name, where, reason)
        return None
    _log.debug("%s of the loop at %s", name, where)
    return steps
