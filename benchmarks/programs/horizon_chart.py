"""Draws the horizon benchmark's JSON, the first argument, as a PNG, the second."""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

PANELS = {
    "claim_p50_ms": "Claim latency, p50 (ms)",
    "claim_p99_ms": "Claim latency, p99 (ms)",
    "claim_buffers": "Buffers touched per claim, with its update",
    "jobs_per_second": "Throughput (jobs/s)",
}


def draw(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    grid = figure.subplots(2, 2, sharex=True)
    for axes, (measure, title) in zip(grid.flat, PANELS.items(), strict=True):
        for name, points in results["series"].items():
            axes.plot([p["finished"] for p in points], [p[measure] for p in points], ".-", label=name)
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xlim(left=0)
        axes.set_ylim(0, 1.08 * axes.dataLim.ymax)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[-1]:
        axes.set_xlabel("Jobs finished under the pin")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(
        "While an idle transaction pins the MVCC horizon\n"
        f"one worker at concurrency {results['concurrency']}, no-op jobs, "
        f"PostgreSQL {results['server']['server_version'].split()[0]}, {results['machine']['cores']} cores"
    )
    return figure


if __name__ == "__main__":
    source, target = sys.argv[1:]
    draw(json.loads(Path(source).read_text())).savefig(target, dpi=130)
