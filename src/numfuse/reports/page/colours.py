"""The page's one scale of heat."""

from __future__ import annotations

from matplotlib.colors import LinearSegmentedColormap, to_hex

INK, FAINT, RULE, COOL = "#1c2330", "#667085", "#d5dae3", "#5b7fb8"
_SCALE = LinearSegmentedColormap.from_list("heat", ["#ffffff", "#ffe9b8", "#ffb870", "#f9825f"])


def heat(share: float) -> str:
    """For a share of the largest time. The root keeps small shares visible."""
    return to_hex(_SCALE(float(share) ** 0.6))
