"""Draw the speed-ups in files written by `--json`: `chart.py OUT.svg TITLE=FILE.json ...`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def speed_up(row):
    times = {engine: result["run"] for engine, result in row.items() if "run" in result}
    return min(t for e, t in times.items() if not e.startswith("treadle")) / times["treadle"]


def main(output, *suites):
    names, ratios = [], []
    for suite in suites:
        title, file = suite.split("=")
        for name, row in json.loads(Path(file).read_text()).items():
            names.append(f"{title} {name}".strip())
            ratios.append(speed_up(row))
    plt.rcParams["svg.fonttype"] = "none"
    _, axes = plt.subplots(figsize=(7, 0.24 * len(names) + 0.8), layout="constrained")
    colours = ["#2a7f62" if ratio >= 1 else "#c0392b" for ratio in ratios]
    bars = axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3, fontsize=8)
    axes.set(xscale="log", xlim=(0.4, 100), ylim=(len(names) - 0.4, -0.6))
    axes.set_xticks([0.5, 1, 2, 4, 8, 16, 32], ["0.5", "1", "2", "4", "8", "16", "32"])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("the best peer's time over Treadle's")
    plt.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
