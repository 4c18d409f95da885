"""The graph, with a box for each group of fused operations, laid out by Graphviz."""

from __future__ import annotations

import html
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pygraphviz
from markupsafe import Markup

from numfuse.reports.inventory import Entry, Inventory
from numfuse.reports.page.colours import FAINT, INK, RULE, heat
from numfuse.reports.wording import clipped, in_seconds, short

MOST_BOXES = 500
_MOST_ROWS = 8
_MOST_INPUTS = 3
_FONT = {"fontname": "Helvetica", "fontsize": 10, "fontcolor": INK}
_LOOP_STYLE = {"style": "rounded", "labeljust": "l", "color": RULE, **_FONT}


def _row(left: str, right: str = "", colour: str = "#ffffff", ink: str = INK) -> str:
    cells = (("left", left, ink), ("right", right, FAINT if colour == "#ffffff" else ink))
    text = "".join(
        f'<td align="{side}" bgcolor="{colour}">'
        f'<font color="{shade}">{html.escape(words)} </font></td>'
        for side, words, shade in cells
    )
    return f"<tr>{text}</tr>"


def _rows(inventory: Inventory, entry: Entry) -> Iterator[str]:
    inputs, operations = list(entry.inputs), entry.operations
    yield from (_row(clipped(name, 44), "in", ink=FAINT) for name in inputs[:_MOST_INPUTS])
    rows: dict[tuple[str, str], list[str]] = {}  # One for each line and shape.
    for node in operations:
        shape = inventory.shape(node.results[0].shape) if node.results else ""
        where = short(node.location) if node.location else ""
        rows.setdefault((where, shape.removesuffix("[]")), []).append(node.op.title)
    listed = list(rows.items())
    for (where, shape), names in listed[:_MOST_ROWS]:
        yield _row(f"{clipped(', '.join(dict.fromkeys(names)), 36)} {shape}", where)
    if rest := sum(len(names) for _, names in listed[_MOST_ROWS:]):
        yield _row(f"and {rest} more", ink=FAINT)
    if not operations:
        yield _row(entry.title, *map(short, list(entry.lines)[:1]))


def drawn(inventories: Sequence[Inventory], seconds: Mapping[Entry, float]) -> Markup:
    """Of a very large program, only the slowest entries are drawn."""
    owners = {entry: inventory for inventory in inventories for entry in inventory.entries}
    kept = set(sorted(owners, key=lambda entry: -seconds.get(entry, 0))[:MOST_BOXES])
    graph = pygraphviz.AGraph(directed=True, ranksep=0.22, nodesep=0.25, bgcolor="transparent")
    graph.node_attr.update(shape="box", margin=0.02, color="#aab2c0", **_FONT)
    graph.edge_attr.update(color="#98a2b3", arrowsize=0.6)
    longest = max(seconds.values(), default=0) or 1
    entries = [entry for entry in owners if entry in kept]
    clusters: dict[int, Any] = {}
    for entry in entries:
        parent = graph
        for loop in entry.loops:
            if id(loop) not in clusters:
                label = f"loop at {short(loop.origin.location)}" if loop.origin else "in parts"
                name, label = f"cluster{len(clusters)}", f"<{html.escape(label)}>"
                clusters[id(loop)] = parent.add_subgraph(name=name, label=label, **_LOOP_STYLE)
            parent = clusters[id(loop)]
        time = in_seconds(seconds[entry]) if entry in seconds else ""
        colour = heat(max(seconds.get(entry, 0) / longest, 0.02))
        rows = _row(f"{entry.name}  {entry.kind}", time, colour) + "".join(
            _rows(owners[entry], entry)
        )
        label = f'<<table border="0" cellspacing="0" cellpadding="2">{rows}</table>>'
        parent.add_node(entry.name, label=label, id=f"graph-{entry.name}")
    edges = ((source, entry) for entry in entries for source in entry.sources if source in kept)
    graph.add_edges_from((source.name, entry.name) for source, entry in edges)
    return inline_svg(graph.draw(format="svg", prog="dot").decode())


def inline_svg(document: str) -> Markup:
    return Markup(document[document.index("<svg") :])
