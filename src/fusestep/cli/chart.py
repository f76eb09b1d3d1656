"""Draws `bench`'s results: step time and memory, ours beside each peer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

_OURS, _PEER = "#d9480f", "#868e96"


def draw(results: Sequence[dict[str, Any]], where: str, path: Path) -> None:
    # Times compare only at one size, so the chart has the first case's. A peer appears once.
    size = results[0]["ours"]["parameters"]
    bars: dict[str, tuple[dict[str, Any], str]] = {}
    for each in results:
        for peer in each["peers"]:
            if peer["parameters"] == size:
                bars.setdefault(peer["name"], (peer, _PEER))
        if each["ours"]["parameters"] == size:
            bars[f"fusestep {each['case']}"] = each["ours"], _OURS

    figure = Figure(figsize=(10, 1 + 0.22 * len(bars)), layout="constrained", facecolor="white")
    panels = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    titles = {"ms": "Milliseconds a step", "bytes_per_parameter": "Bytes a parameter"}
    for panel, (key, title) in zip(panels, titles.items(), strict=True):
        drawn = panel.barh(
            list(bars), [row[key] for row, _ in bars.values()], color=[color for _, color in bars.values()]
        )
        panel.bar_label(drawn, fmt="%.0f" if key == "ms" and size > 1e7 else "%.1f", padding=3, fontsize=8)
        panel.set_title(title, loc="left", fontsize=10)
        panel.margins(x=0.12, y=0.01)
        panel.tick_params(length=0, labelsize=8, labelbottom=False)
        panel.spines[:].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel(
        f"{size / 1e6:.0f}M parameters; {where}. Bytes are weights, gradients and state.", fontsize=8
    )
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
