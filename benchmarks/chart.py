"""Draws docs/performance.svg from the tables of speed in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| (\w+) \|.* \| ([\d.]+)× \|$", re.MULTILINE)


def ratios(page, heading):
    section = page.split(f"\n## {heading}\n")[1].split("\n#")[0]
    return {name: float(ratio) for name, ratio in ROW.findall(section)}


def draw(axes, title, rows):
    colours = ["#2a6fb0" if ratio >= 1 else "#c26a2a" for ratio in rows.values()]
    bars = axes.barh(list(rows), [ratio - 1 for ratio in rows.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in rows.values()], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.2)  # Room for the bars' labels.
    axes.set(xscale="log", title=title, xlabel="speed beside PyTorch's best mode")
    axes.set_xticks([1, 2, 4, 8], ["1×", "2×", "4×", "8×"])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lazygrad"})
    figure, panels = plt.subplots(1, 2, figsize=(10, 5), sharex=True, sharey=True, layout="constrained")
    for axes, heading in zip(panels, ("H100", "CPU"), strict=True):
        draw(axes, heading, ratios(page, heading))
    panels[0].invert_yaxis()
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})
