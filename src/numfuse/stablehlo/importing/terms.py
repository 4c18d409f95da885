"""Small blocks as expression trees, in which rules recognise sums, argmax and sort keys."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL
from numfuse.stablehlo.importing.program import Operation, ParsedBlock, TensorType
from numfuse.stablehlo.importing.translation import Body, apply

_LARGEST = 2000  # Nodes in a tree, which repeats what the block shares.
_COMBINERS = {
    **{name: name for name in ("add", "multiply", "maximum", "minimum")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
}


@dataclass(frozen=True)
class Term:
    """`detail` is a parameter's position, an outer value's number, or the attributes."""

    name: str  # An operation's, a comparison's direction, "parameter", "outer" or "opaque".
    operands: tuple[Term, ...] = ()
    detail: Hashable = None
    operation: Operation | None = field(default=None, compare=False)
    size: int = field(default=1, compare=False)

    def parameters(self) -> set[Hashable]:
        if self.name in ("parameter", "opaque"):
            return {self.detail if self.name == "parameter" else None}
        return set().union(*(operand.parameters() for operand in self.operands))

    def renamed(self, positions: dict[Hashable, int]) -> Term:
        if self.name == "parameter":
            return parameter(positions[self.detail])
        operands = tuple(operand.renamed(positions) for operand in self.operands)
        return Term(self.name, operands, self.detail, self.operation, self.size)

    def outline(self) -> Hashable:
        """The names alone, as nested tuples in which a parameter is its position."""
        if self.name == "parameter":
            return self.detail
        return (self.name, *(operand.outline() for operand in self.operands))

    @property
    def is_total_order(self) -> bool:
        attributes = self.operation.attributes if self.operation else {}
        return attributes.get("compare_type") == "TOTALORDER"


def parameter(position: int) -> Term:
    return Term("parameter", detail=position)


def terms_of(block: ParsedBlock, arguments: Sequence[Term] | None = None) -> list[Term]:
    """The block's results, with calls inlined."""
    if arguments is None:
        arguments = [parameter(at) for at in range(len(block.parameters))]
    terms = dict(zip(block.parameters, arguments, strict=True))

    def term(number: int) -> Term:
        return terms.get(number) or Term("outer", detail=number)

    for operation in block.operations:
        operands = tuple(map(term, operation.operands))
        size = 1 + sum(operand.size for operand in operands)
        if operation.name == "func.call":
            results = terms_of(operation.regions[0], operands)
        elif operation.regions or len(operation.results) != 1 or size > _LARGEST:
            results = [Term("opaque", detail=object()) for _ in operation.results]
        else:
            attributes = operation.attributes
            value = attributes["value"].tobytes() if operation.name == "constant" else None
            name = attributes.get("comparison_direction", operation.name)
            detail = (operation.types, value or repr(attributes))
            results = [Term(name, operands, detail, operation, size)]
        terms.update(zip(operation.results, results, strict=True))
    return list(map(term, block.results))


def evaluated(term: Term, body: Body, arguments: Sequence[Value]) -> Value:
    """Emit a term that has nothing opaque in it."""
    if term.operation:
        operands = [evaluated(operand, body, arguments) for operand in term.operands]
        return apply(term.operation, operands, body.values)[0]
    assert isinstance(term.detail, int)
    return arguments[term.detail] if term.name == "parameter" else body.values[term.detail]


def combiners(block: ParsedBlock) -> list[str] | None:
    """If each result combines its own two parameters in a standard way, the graph's names."""
    names, count = [], len(block.results)
    for at, (term, type) in enumerate(zip(terms_of(block), block.types, strict=False)):
        own = {parameter(at), parameter(count + at)}
        if term.name not in _COMBINERS or set(term.operands) != own:
            return None
        names.append(graph_name(_COMBINERS[term.name], type))
    return names


def graph_name(name: str, type: TensorType | Value) -> str:
    """The arithmetic of booleans is logic."""
    logic = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
    return f"bitwise_{logic[name]}" if type.dtype == BOOL and name in logic else name
