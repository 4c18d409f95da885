"""The derivative of a special function, from the tables in `slopes`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from numfuse.errors import CaptureError
from numfuse.ir.graph import Value, current_region
from numfuse.ops import build
from numfuse.ops.special import SpecialFunction
from numfuse.ops.special.slopes import EQUIVALENTS, INVERSES, ONLY_REAL, SLOPES, STEPWISE, Formula
from numfuse.ops.special.terms import NoLoop, Term
from numfuse.ops.tables import JVP, Tangents, push_forward
from numfuse.ops.tools import is_inexact, scale, total


@JVP.register(SpecialFunction)
def _jvp(
    op: SpecialFunction, operands: Sequence[Value], tangents: Tangents, result: Value
) -> Value | None:
    """Slopes are computed in double precision, whatever the operands' own."""
    if op.name in STEPWISE:
        return None
    if op.name in ONLY_REAL and result.dtype.kind == "c":
        raise _refusal(op, result, " for complex numbers")
    terms, moves = list(map(Term, operands)), [item and Term(item).value for item in tangents]
    try:
        if op.name in EQUIVALENTS:
            found = _through(EQUIVALENTS[op.name], terms, moves)
        elif op.name in INVERSES:
            found = _of_inverse(*INVERSES[op.name], terms, moves, Term(result))
        else:
            found = _by_slopes(op, operands, moves, result)
    except NoLoop:
        raise _refusal(op, result, f" for {result.dtype}") from None
    return found and build.cast(found, result.dtype)


def _refusal(op: SpecialFunction, result: Value, detail: str) -> CaptureError:
    return CaptureError(
        f"`{op.title}` has no derivative{detail}",
        result.producer.location if result.producer else None,
        hint="give it one with `custom_jvp`, or pass that argument through `stop_gradient`",
    )


def _by_slopes(
    op: SpecialFunction, operands: Sequence[Value], tangents: Tangents, result: Value
) -> Value | None:
    count = len(op.dtypes[1])
    outputs = [replace(op, output=at)(*operands) for at in range(count)] if count > 1 else [result]
    terms, parts = list(map(Term, (*operands, *outputs))), []
    for position, tangent in enumerate(tangents):
        if not tangent:
            continue
        if op.name not in SLOPES or not (formula := SLOPES[op.name][position]):
            raise _refusal(op, result, f" in argument {position + 1}" if operands[1:] else "")
        slope, dtype = formula(*terms), terms[-1].value.dtype
        factor = (slope[op.output] if count > 1 else slope).value
        parts.append(scale(build.cast(tangent, dtype), build.cast(factor, dtype)))
    return total(*parts)


def _through(formula: Formula, terms: Sequence[Term], tangents: Tangents) -> Value | None:
    """The tangent of a formula's result, by the rules of the operations that it emits."""
    moves = {term.value: move for term, move in zip(terms, tangents, strict=True) if move}
    nodes = current_region().nodes
    start = len(nodes)
    result = formula(*terms).value
    for node in nodes[start:]:
        given = list(map(moves.get, node.operands))
        if any(given) and is_inexact(node.result) and not node.op.is_locally_constant:
            if move := push_forward(node, given)[0]:
                moves[node.result] = move
    return moves.get(result)


def _of_inverse(
    position: int, formula: Formula, terms: Sequence[Term], tangents: Tangents, root: Term
) -> Value | None:
    """`formula`, with `root` in place of the operand at `position`, gives that operand."""
    terms = [root if at == position else term for at, term in enumerate(terms)]
    one = build.full(root.value.shape, 1, root.value.dtype)
    slope = _through(formula, terms, [one if term is root else None for term in terms])
    drift = _through(
        formula, terms, [None if at == position else t for at, t in enumerate(tangents)]
    )
    gap = total(tangents[position], drift and build.apply("negative", drift))
    return gap and slope and scale(gap, slope, "divide")
