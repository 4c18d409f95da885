"""Reads from the sites which statements are native, and why the others are Python's."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

from numfuse.dispatch.breaks.functions import Drivers, SplitFunction
from numfuse.dispatch.breaks.payoff import TooSmall
from numfuse.dispatch.breaks.regions import Compiled, RegionSite
from numfuse.errors import CaptureError
from numfuse.frontend.breaks.drivers import inner_blocks
from numfuse.frontend.breaks.probes import does_nothing
from numfuse.frontend.host.effects import OutputOnly
from numfuse.frontend.rewrite.scopes import own_nodes
from numfuse.ir.location import Location
from numfuse.reports.breaks import Cause, Statement, Survey, Way

_TOO_SMALL = Cause(None, "too little work on numbers and arrays to repay a call of compiled code")
_COLD = Cause(None, "not run often enough yet to be worth compiling")
_OUTPUT = ("printing, logging and progress bars stay in Python", "if that is slow, show less often")
_APART = "In a statement of its own, it would leave the rest of this one free to compile"
_KEYWORDS: dict[type, str] = {
    **dict.fromkeys((ast.Yield, ast.YieldFrom), "yield"),
    **dict.fromkeys((ast.Import, ast.ImportFrom), "import"),
    **{ast.Await: "await", ast.ClassDef: "class", ast.Global: "global", ast.Nonlocal: "nonlocal"},
}


def _cause_of(refusal: CaptureError, near: Location) -> Cause:
    if isinstance(refusal, TooSmall):
        return _TOO_SMALL
    if isinstance(refusal, OutputOnly):
        return Cause(refusal.where or near, *_OUTPUT)
    return Cause(refusal.where or near, refusal.message, refusal.hint)


def survey(
    families: Iterable[Drivers], refusal: CaptureError, start: Location
) -> tuple[Survey, list[Compiled]]:
    """With the compiled regions. `refusal` is why the function at `start` is not one graph."""
    splits = [one for family in families for one in tuple(family.functions.values()) if one]
    regions: list[Compiled] = []
    statements = [one for split in splits for one in _Surveyor(split, regions).statements()]
    first = _cause_of(refusal, start)
    if isinstance(refusal, TooSmall):
        first = Cause(start, refusal.message, f"{refusal.hint}, or insist with `strict=True`")
    return Survey(first, statements), regions


def _has_other_arithmetic(statement: ast.stmt) -> bool:
    """As in `u + k * (matrix @ u)`, where one of the operations needs Python."""
    is_simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.Return)
    return is_simple and sum(isinstance(node, ast.BinOp) for node in own_nodes([statement])) > 2


class _Surveyor:
    def __init__(self, split: SplitFunction, regions: list[Compiled]) -> None:
        self._anatomy, self._regions = split.anatomy, regions
        self._sites = {site.statements[0]: site for site in split.regions.values()}

    def statements(self) -> Iterator[Statement]:
        return self._block(self._anatomy.tree.body, 0)

    def _where(self, node: ast.stmt | ast.expr) -> Location:
        code = self._anatomy.code
        return Location(code.co_filename, node.lineno, code.co_name)

    def _block(self, block: Sequence[ast.stmt], around: int) -> Iterator[Statement]:
        """`around` is the number of the region that holds the block, or else 0."""
        numbers = dict.fromkeys(block, around)
        for statement in block:
            site = self._sites.get(statement)
            if not numbers[statement] and site and site.is_native and site.region:
                self._regions.append(site.region)
                numbers |= dict.fromkeys(site.statements, len(self._regions))
            where, number = self._where(statement), numbers[statement]
            if does_nothing(statement):
                continue
            if number:
                yield Statement(where, Way.NATIVE, region=number)
            elif site and not site.has_run:
                yield Statement(where, Way.NOT_RUN)
            else:
                yield Statement(where, Way.PYTHON, cause=self._cause(statement, site))
            for place in inner_blocks(statement):
                yield from self._block(getattr(*place), number)

    def _cause(self, statement: ast.stmt, site: RegionSite | None) -> Cause | None:
        if site and site.refusal:
            cause = _cause_of(site.refusal, where := self._where(statement))
            is_own = cause.where == where and not isinstance(site.refusal, OutputOnly)
            if is_own and _has_other_arithmetic(statement):
                return cause._replace(hint=f"{cause.hint}. {_APART}")
            return cause
        if site:
            return _COLD
        if isinstance(statement, ast.For | ast.While):
            for node in own_nodes([statement]):
                if (word := _KEYWORDS.get(type(node))) and isinstance(node, ast.stmt | ast.expr):
                    message = f"a compiled region cannot hold `{word}`"
                    return Cause(self._where(node), message, "move it out of the loop")
        return None
