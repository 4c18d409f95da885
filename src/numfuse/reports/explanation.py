"""The text of `fast.explain(...)`."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from numfuse.backends.cpu.backend import CPU
from numfuse.errors import CaptureError
from numfuse.ir.graph import Node
from numfuse.loops.ir.lanes import SideBySide
from numfuse.loops.ir.program import Kernel, Repeat, Tiles, walk
from numfuse.loops.ir.tiles import Reordered
from numfuse.reports.breaks import WHY, GraphBreak, Survey, described
from numfuse.reports.costs import CostAnalysis, KernelCost, costs_of, loop_costs, trip_count
from numfuse.reports.fusions import copied_inputs, readers, separations, why_copied
from numfuse.reports.inventory import Entry, Inventory, Kind, alike
from numfuse.reports.recompiles import Change, History
from numfuse.reports.subject import Subject
from numfuse.reports.wording import counted, in_bytes, in_flops, quoted, short, spans

_MOST_LINES = 12


def group_name(group: Sequence[Entry]) -> str:
    return group[0].name + (f" and {len(group) - 1} like it" if group[1:] else "")


def _times(cost: KernelCost) -> str:
    if cost.runs is None:
        return "as often as the data decide"
    return "once" if cost.runs == 1 else f"{cost.runs:,} times"


def _kernels(inventory: Inventory, costs: dict[Entry, KernelCost]) -> Iterator[str]:
    following = readers(inventory)
    for group in alike(entry for entry in inventory.entries if entry.kind.is_kernel):
        entry, cost = group[0], costs[group[0]]
        amounts = f"{in_flops(cost.flops)}, {in_bytes(cost.bytes_accessed)}"
        runs = "" if cost.runs == 1 else f", run {_times(cost)}"
        yield f"{group_name(group)}: {entry.title} ({amounts}{runs})"
        lines = sorted(entry.lines, key=lambda where: (where.file, where.line))
        yield from (f"    {quoted(where)}" for where in lines[:_MOST_LINES])
        if lines[_MOST_LINES:]:
            yield f"    and {spans(lines[_MOST_LINES:])}"
        yield from (f"    {text}" for text in separations(entry, following[entry]))


def _fates(inventory: Inventory) -> dict[Node | None, str]:
    fates: dict[Node | None, str] = {}
    is_cpu = isinstance(inventory.subject.backend, CPU)
    for entry in inventory.of_step.values():
        if isinstance(step := entry.step, Reordered):
            fates[step.origin] = "runs many passes on one tile at a time"
        elif isinstance(step, Repeat):
            is_shared = is_cpu and isinstance(step, Tiles)
            inside = " over single elements" if entry.kind is Kind.SCALAR_LOOP else ""
            sharing = ", which threads share" if is_shared else ""
            fates[step.origin] = f"stays a loop{inside}{sharing}"
        elif isinstance(step, Kernel) and step.origin:
            inner = step.origin.nested
            fates |= dict.fromkeys([step.origin, *inner], f"became kernel {entry.name}")
    threaded = {step.origin for step in walk(inventory.program.body) if isinstance(step, Tiles)}
    for step in walk(inventory.program.body):
        if isinstance(step, SideBySide) and step.origin:
            sharing = ", which threads share" if step.origin in threaded else ""
            fates |= dict.fromkeys(fates.keys() & step.origin.nested, "runs in all lanes at once")
            fates[step.origin] = f"runs in groups of {step.width} vector lanes{sharing}"
    return fates


def _loops(inventory: Inventory) -> Iterator[str]:
    for where, (copies, why) in inventory.subject.program.unrolled_loops.items():
        yield quoted(where)
        if isinstance(why, CaptureError):
            why = f"at {short(why.where)} {why.message}"
        yield f"    unrolled into {copies:,} copies, because {why}"
    fates = _fates(inventory)
    found = {
        (cost, fates.get(node, "is not reached")): None for node, cost in loop_costs(inventory)
    }
    for cost, fate in found:
        yield quoted(cost.line)
        yield f"    {fate}: {trip_count(cost)}"


def _of_kind(kind: Kind, costs: dict[Entry, KernelCost]) -> Iterator[str]:
    for group in alike(entry for entry in costs if entry.kind is kind):
        entry, cost = group[0], costs[group[0]]
        yield quoted(next(iter(entry.lines), None))
        if kind is Kind.COPY:
            what = f"copies {in_bytes(cost.bytes_accessed / 2)}, because {why_copied(entry)}"
        elif kind is Kind.COLLECTIVE:
            what = f"{entry.title} runs {_times(cost)}, and sends {cost.bytes_sent:,} bytes in all"
        else:
            what = f"`{entry.title}` is called in Python {_times(cost)}"
        yield f"    {group_name(group)}: {what}"


def _compiles(history: History, pending: Change | None) -> Iterator[str]:
    yield f"compiled {counted(history.count, 'time')} so far"
    causes = [(f"compile {number}", cause) for number, cause in history.causes]
    causes += [("these arguments would recompile", pending)] if pending else []
    yield from (f"{label}: {cause.what}" for label, cause in causes)
    yield from (f"hint: {cause.hint}" for _, cause in causes[-1:] if cause.hint)


def _sections(inventory: Inventory, analysis: CostAnalysis) -> dict[str, Iterable[str]]:
    costs = dict(zip(inventory.entries, analysis.per_kernel, strict=True))
    return {
        "Kernels": _kernels(inventory, costs),
        "Loops": _loops(inventory),
        "Copies": itertools.chain(copied_inputs(inventory.subject), _of_kind(Kind.COPY, costs)),
        "Host calls": _of_kind(Kind.HOST_CALL, costs),
        "Collectives": _of_kind(Kind.COLLECTIVE, costs),
    }


def _titled(sections: Mapping[str, Iterable[str]], gap: Sequence[str]) -> Iterator[str]:
    for title, section in sections.items():
        if body := [f"  {line}" for line in section]:
            yield from (*gap, title, *body)


def _missed(refusal: CaptureError | None) -> Iterator[str]:
    if refusal:
        latest = GraphBreak(refusal.where, refusal.message, refusal.hint, (), 0)
        yield from filter(None, described([latest], lambda _: ""))


def explain(
    subject: Subject, history: History, pending: Change | None, missed: CaptureError | None
) -> str:
    """`pending` is why the subject's call would compile, if it would.

    `missed` is why Python ran the latest call that it did run.
    """
    inventory = Inventory(subject)
    analysis = costs_of(inventory)
    lines = [f"{inventory.graph.name}: {analysis.summary}"]
    if subject.is_shared:
        lines.append("These are the kernels and costs of one device.")
    elif not isinstance(subject.backend, CPU):
        name = type(subject.backend).__name__
        lines.append(
            f"These are numfuse's own kernels. The {name} back end may group work otherwise."
        )
    sections = _sections(inventory, analysis) | {"Recompiles": _compiles(history, pending)}
    sections["Why some calls have run in Python"] = _missed(missed)
    return "\n".join([*lines, *_titled(sections, [""])])


def explain_breaks(
    name: str, survey: Survey, regions: Sequence[Sequence[Subject]], has_run: bool
) -> str:
    """Each region has a subject for each of its specialisations, the newest first."""
    if has_run:
        around = f"around {counted(len(regions), 'compiled region')}"
        around = around if regions else "with no compiled region"
        lines = [f"{name}: runs in Python, {around}", "This is what its calls so far have shown."]
    else:
        lines = [
            f"{name}: runs in Python, around the loops and array statements that can be compiled",
            "It has not run yet, so only its first graph break is known.",
            "To see every line, profile it, or call it and then explain it again.",
        ]
    causes = described(survey.breaks({}), lambda _: "")
    sections: dict[str, Iterable[str]] = {"Lines": survey.listing(), WHY: causes}
    numbers = collections.Counter[str]()
    for number, (newest, *others) in enumerate(regions, 1):
        inventory = Inventory(newest, None, numbers)
        analysis = costs_of(inventory)
        place = spans(one.where for one in survey.statements if one.region == number)
        versions = [f"It is the newest of {len(others) + 1} versions."] if others else []
        parts = _titled(_sections(inventory, analysis), [])
        sections[f"Region r{number}, {place}"] = [analysis.summary, *versions, *parts]
    return "\n".join([*lines, *_titled(sections, [""])])
