"""Fills in the page's template. All text is escaped, unless it is `Markup`."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numfuse.errors import CaptureError, needs_extra
from numfuse.ir.location import Location
from numfuse.loops.ir.printer import Printer, to_text
from numfuse.loops.ir.program import Step
from numfuse.reports import wording
from numfuse.reports.breaks import Way
from numfuse.reports.buffers import Buffer, plan_buffers
from numfuse.reports.fusions import readers, separations, why_copied
from numfuse.reports.inventory import Inventory, Kind
from numfuse.reports.timings import Timings, rate_text

with needs_extra("report", "a profile's page"):
    import jinja2

    from numfuse.reports.page import drawing, plots, sources
    from numfuse.reports.page.colours import heat

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("numfuse.reports", "page"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters.update(
    seconds=wording.in_seconds,
    bytes=wording.in_bytes,
    flops=wording.in_flops,
    spans=wording.spans,
    rate=rate_text,
    heat=heat,
)
_FRAME_HEIGHT = 760


class _NamingPrinter(Printer):
    def __init__(self, inventory: Inventory) -> None:
        super().__init__()
        self._entries = inventory.of_step

    def step(self, step: Step) -> list[str]:
        lines, entry = super().step(step), self._entries.get(id(step))
        return [f"{lines[0]}  # {entry.name}", *lines[1:]] if entry and entry.name else lines


def _stage(inventory: Inventory, stage: str) -> str:
    if stage == "loops":
        return to_text(inventory.program, _NamingPrinter(inventory))
    try:
        return inventory.subject.as_text(stage)
    except (CaptureError, ValueError) as error:
        return str(error)


def _stages(inventories: Sequence[Inventory]) -> dict[str, str]:
    """The regions of a function with graph breaks follow one another."""
    if not inventories:
        return {}
    own = getattr(inventories[0].subject.backend, "stages", ())
    names = dict.fromkeys(["graph", "optimized", "loops", "llvm", "asm", *own])
    return {name: "\n\n".join(_stage(one, name) for one in inventories) for name in names}


def _files(profile: Timings) -> dict[str, dict[int, float]]:
    """The seconds of each line that became code. The slowest file comes first."""
    files: dict[str, dict[int, float]] = {}
    for where, seconds in profile.lines.items():
        files.setdefault(where.file, {})[where.line] = seconds
    for entry in profile._entries:
        for where in entry.lines:
            files.setdefault(where.file, {}).setdefault(where.line, 0)
    for one in profile.breaks:
        for where in filter(None, [one.where]):
            files.setdefault(where.file, {}).setdefault(where.line, 0)
    return files


def _ways(profile: Timings) -> dict[tuple[str, int], Way]:
    """How each line ran, be it one that took no time of its own."""
    if not profile._survey:
        return {}
    statements = profile._survey.statements
    ways: dict[Location, Way] = {one.where: one.way for one in statements if one.way is Way.NATIVE}
    ways |= {one.where: Way.PYTHON for one in profile.breaks if one.where}
    ways |= {where: profile._way(where) for where in profile.lines}
    return {(where.file, where.line): way for where, way in ways.items()}


def _key(where: Location, files: list[str]) -> str:
    """A line is named by its file's number and its own."""
    return f"{files.index(where.file)}:{where.line}"


def _python_lines(profile: Timings, files: list[str]) -> dict[str, Any]:
    """What the script needs of each line that ran in Python, or is the reason why others did."""
    found: dict[str, Any] = {}
    blamed = [one.where for one in profile.breaks if one.where]
    for where in (*profile.python_lines, *blamed) if profile._survey else ():
        seconds = profile.python_lines.get(where, 0)
        facts = [f"{wording.in_seconds(seconds)} in Python"] if seconds else []
        causes = [one for one in profile.breaks if where in (one.where, *one.lines)]
        reasons = [text for one in causes for text in one.sentences(seen_from=where)]
        details = {"title": wording.short(where), "facts": facts, "reasons": reasons}
        found.setdefault(_key(where, files), details)
    return found


def _details(profile: Timings, files: list[str]) -> dict[str, Any]:
    """What the script needs of each entry."""
    found = {}
    following = {at: after for one in profile._inventories for at, after in readers(one).items()}
    for entry, cost in zip(profile._entries, profile.costs.per_kernel, strict=True):
        time = profile._times.get(entry)
        flops = time.flops if time and time.flops is not None else cost.flops
        moved = (
            time.bytes_accessed if time and time.bytes_accessed is not None else cost.bytes_accessed
        )
        runs = time.runs if time else cost.runs
        facts = [wording.in_seconds(time.seconds), time.limit(profile.ceilings)] if time else []
        facts += [wording.in_flops(flops), f"{wording.in_bytes(moved)} moved"]
        facts += [] if runs in (None, 1) else [wording.counted(runs or 0, "run")]
        reasons = [f"copies, because {why_copied(entry)}"] if entry.kind is Kind.COPY else []
        reasons += separations(entry, following[entry]) if entry.kind.is_kernel else []
        found[entry.name] = {
            "title": entry.title,
            "facts": list(filter(None, facts)),
            "reasons": reasons,
            "inputs": list(entry.inputs),
            "lines": {
                _key(where, files): share * (time.seconds if time else 1)
                for where, share in entry.lines.items()
            },
        }
    return found


def _lifetimes(inventories: Sequence[Inventory]) -> str | None:
    """Regions stand side by side."""
    buffers: list[Buffer] = []
    names: list[str] = []
    for inventory in inventories:
        shift = len(names)
        own = plan_buffers(inventory).buffers
        buffers += [replace(one, first=one.first + shift, last=one.last + shift) for one in own]
        names += [entry.name for entry in inventory.entries if entry.step]
    return plots.lifetimes(buffers, names)


def page(profile: Timings) -> str:
    inventories, files = profile._inventories, _files(profile)
    seconds = {entry: time.seconds for entry, time in profile._times.items()}
    stages = _stages(inventories)
    ways = _ways(profile)
    basenames = list(map(os.path.basename, files))
    return _TEMPLATES.get_template("page.html").render(
        profile=profile,
        has_breaks=profile._survey is not None,
        between=profile._outside_seconds,
        breaks=[(one, one.where and _key(one.where, list(files))) for one in profile.breaks],
        files=[
            (
                name,
                times,
                {n: way for (at, n), way in ways.items() if at == file},
                list(sources.excerpts(file, times)),
            )
            for name, (file, times) in zip(basenames, files.items(), strict=True)
        ],
        slowest_line=max(profile.lines.values(), default=0) or 1,
        slowest_kernel=max(seconds.values(), default=0) or 1,
        token_styles=sources.token_styles(),
        graph=drawing.drawn(inventories, seconds),
        undrawn=max(len(profile._entries) - drawing.MOST_BOXES, 0),
        roofline=plots.roofline(profile.kernels, profile.ceilings),
        lifetimes=_lifetimes(inventories),
        stages=stages,
        data={
            "kernels": _details(profile, list(files)),
            "python": _python_lines(profile, list(files)),
            "stages": stages,
            "files": basenames,
        },
    )


def framed(document: str) -> str:
    """For a notebook, whose own styles and scripts must stay apart from the page's."""
    style = f"width:100%;height:{_FRAME_HEIGHT}px;border:1px solid #d5dae3"
    contents = html.escape(document)
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{contents}"></iframe>'
