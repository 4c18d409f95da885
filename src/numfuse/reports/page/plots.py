"""The roofline and the buffers' lifetimes. Each mark's id ends in the name of its kernel."""

from __future__ import annotations

import io
from collections.abc import Sequence

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from numfuse.reports.buffers import Buffer
from numfuse.reports.ceilings import Ceilings
from numfuse.reports.page.colours import COOL, FAINT, INK, RULE, heat
from numfuse.reports.page.drawing import inline_svg
from numfuse.reports.timings import KernelTime
from numfuse.reports.wording import in_bytes

_MOST_MARKS = 1000


def _axes(x: str, y: str) -> Axes:
    axes = Figure(figsize=(5.8, 5), layout="constrained").subplots()
    axes.set_xlabel(x, color=FAINT)
    axes.set_ylabel(y, color=FAINT)
    axes.tick_params(which="both", color=RULE, labelcolor=FAINT, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(RULE)
    axes.grid(color="#eef0f4")
    axes.set_axisbelow(True)
    return axes


def _svg(axes: Axes) -> Markup:
    text = io.StringIO()
    unstated = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        axes.figure.savefig(text, format="svg", metadata=unstated)  # type: ignore[union-attr]
    return inline_svg(text.getvalue())


def roofline(kernels: Sequence[KernelTime], ceilings: Ceilings) -> Markup | None:
    slowest = sorted(kernels, key=lambda kernel: -kernel.seconds)[:_MOST_MARKS]
    points = [
        (kernel, kernel.flops / kernel.bytes_accessed, kernel.gigaflops_per_second)
        for kernel in slowest
        if kernel.flops and kernel.bytes_accessed and kernel.gigaflops_per_second
    ]
    if not points:
        return None
    axes = _axes("flops for each byte moved", "GFLOP/s")
    axes.set(xscale="log", yscale="log")
    intensities = [intensity for _, intensity, _ in points]
    span = np.geomspace(min(0.1, *intensities) / 2, max(30, *intensities) * 2, 200)
    peak = max(kernel.peak_flops for kernel, _, _ in points)
    for name, rate, style in (("cache", ceilings.cache, "--"), ("memory", ceilings.memory, "-")):
        label = f"from {name}: {rate / 1e9:.0f} GB/s, up to {peak / 1e9:.0f} GFLOP/s"
        axes.plot(span, np.minimum(span * rate, peak) / 1e9, style, color=COOL, label=label)
    for kernel, intensity, rate in points:
        share = kernel.seconds / points[0][0].seconds
        mark = {"c": heat(max(share, 0.05)), "edgecolors": INK, "gid": f"roofline-{kernel.name}"}
        axes.scatter([intensity], [rate], 25 + 200 * share, linewidths=0.5, zorder=3, **mark)  # type: ignore[arg-type]
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.legend(loc="lower right", frameon=False, fontsize=9, labelcolor=FAINT)
    return _svg(axes)


def lifetimes(buffers: Sequence[Buffer], names: Sequence[str]) -> Markup | None:
    """`names` has the entry at each position."""
    if not buffers:
        return None
    axes = _axes("kernels, in order", "place in the temporary memory")
    largest = sorted(buffers, key=lambda buffer: -buffer.size)[:_MOST_MARKS]
    for number, buffer in enumerate(largest):
        corner, width = (buffer.first - 0.5, buffer.offset), buffer.last - buffer.first + 1
        colour = "#dfe6d2" if buffer.is_borrowed else "#c3d3ee"
        name = f"buffer{number}-{buffer.maker.name}"
        style = {"facecolor": colour, "edgecolor": COOL, "linewidth": 0.4}
        axes.add_artist(Rectangle(corner, width, buffer.size, gid=name, **style))  # type: ignore[arg-type]
    top = max(buffer.offset + buffer.size for buffer in largest)
    axes.set(xlim=(-0.5, len(names) - 0.5), ylim=(0, 1.03 * top))
    labels = dict(enumerate(names))
    axes.xaxis.set_major_locator(MaxNLocator(12, integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: labels.get(value, "")))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: in_bytes(value)))
    return _svg(axes)
