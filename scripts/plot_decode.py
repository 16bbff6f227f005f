"""Draws tokens per second from the files that `xpu-ops bench decode --json` wrote, with a panel for each model."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path)
    parser.add_argument("files", nargs="+", type=Path)
    arguments = parser.parse_args()
    panels: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)  # tokens per second, and the limit
    for file in arguments.files:
        document = json.loads(file.read_text())
        setup = document["setup"]
        for name, figures in document["results"].items():
            if isinstance(figures, dict) and "plain launches" not in name:
                label = f"{name}, {setup['bits']} bits" if name == "xpu_ops" and setup["bits"] else name
                limit = 1e9 * setup["copy GB/s"] / figures["token_bytes"]
                panels[setup["model"]][label] = 1e3 / figures["token_ms"], limit

    figure = Figure(figsize=(9, 0.8 + 1.9 * len(panels)), layout="constrained")
    figure.suptitle(
        f"Tokens per second on {setup['device'].partition(' (')[0]}. Each line marks that contender's bandwidth limit."
    )
    for axes, (model, bars) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels.items(), strict=True):
        names = sorted(bars, key=lambda name: bars[name])
        speeds, limits = zip(*(bars[name] for name in names), strict=True)
        drawn = axes.barh(names, speeds, color=["#0068b5" if "xpu_ops" in name else "#b8b8b8" for name in names])
        axes.bar_label(drawn, fmt="%.0f", padding=3, bbox={"facecolor": "white", "edgecolor": "none", "pad": 0})
        axes.scatter(limits, names, marker="|", s=300, color="black", zorder=2)
        axes.set_title(model, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(arguments.chart, dpi=100)


if __name__ == "__main__":
    main()
