"""Draw the docs' chart from the results of race.py or experts.py.

python benchmarks/race.py --json race.json
python benchmarks/chart.py race.json docs/race.svg
"""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure


def best_peer(row):
    if not (engines := row.get("engines")):
        return "port"
    peers = [name for name, result in engines.items() if name != "numfuse" and "time" in result]
    return min(peers, key=lambda name: engines[name]["time"])


def draw(results):
    figure = Figure(figsize=(7.5, 1 + 0.24 * len(results)), layout="constrained")
    axes = figure.subplots()
    for kind in dict.fromkeys(row["kind"] for row in results.values()):
        names = [name for name, row in results.items() if row["kind"] == kind]
        names.sort(key=lambda name: -results[name]["ratio"])
        ratios = [results[name]["ratio"] for name in names]
        label = f"{kind}: {statistics.geometric_mean(ratios):.2f}"
        bars = axes.barh(names, [ratio - 1 for ratio in ratios], left=1, label=label)
        peers = (best_peer(results[name]) for name in names)
        notes = [f"{ratio:.2f} ({peer})" for ratio, peer in zip(ratios, peers, strict=True)]
        axes.bar_label(bars, notes, padding=3, fontsize=8)
    ratios = [1, *(row["ratio"] for row in results.values())]
    axes.set_xscale("log", base=2)
    axes.set(xlim=(min(ratios) / 2, 2 * max(ratios)), ylim=(len(results) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("The best peer's time over numfuse's")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path, help="its suffix gives the format")
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    if missing := [name for name, row in results.items() if not row["ratio"]]:
        parser.error(f"{', '.join(missing)} had no ratio")
    with mpl.rc_context({"svg.fonttype": "none", "font.size": 9}):
        draw(results).savefig(options.picture)


if __name__ == "__main__":
    main()
