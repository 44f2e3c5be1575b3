"""Draws the results of `graphfence bench --json` against the bandwidth limit.

Files for the same workload are joined, and a contender that is in several gets its median.

    python benchmarks/plot_speed.py speed.png RESULT.json ...
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"graphfence": "#1f5fa8", "inductor": "#d9902f", "transformers": "#8a8f98"}


def label(run: dict) -> str:
    parts = [run["model"].removeprefix("random:").upper(), f"batch {run['batch']}"]
    if run["context"] != 128:
        parts.append(f"context {run['context']:,}")
    if run["shard_of"] > 1:
        parts.append(f"1 rank of {run['shard_of']}, no collectives")
    return ", ".join(parts)


def main(picture: str, files: list[str]) -> None:
    runs = [json.loads(Path(file).read_text()) for file in files]
    rows = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for result in run["results"]:
            if result["name"] in COLOURS:
                rows[label(run)][result["name"]].append(result)
    figure, axes = plt.subplots(figsize=(9, 5.2), layout="constrained")
    top, ticks, legend = 0.0, [], {}
    for contenders in rows.values():
        ticks.append(top + (len(contenders) - 1) / 2)
        for name, results in contenders.items():
            share, rate = (
                statistics.median(result[field] for result in results)
                for field in ("bandwidth_share", "tokens_per_second")
            )
            legend[name] = axes.barh(top, 100 * share, 0.92, color=COLOURS[name])
            text = f"{rate:,.0f} tokens/s "
            axes.text(100 * share, top, text, ha="right", va="center", color="white", size=8)
            top += 1
        top += 0.7
    axes.axvline(100, color="black", linestyle="--", linewidth=1)
    axes.set_yticks(ticks, list(rows))
    axes.invert_yaxis()
    axes.set_xlabel(f"% of the measured memory bandwidth, {runs[0]['hardware']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
