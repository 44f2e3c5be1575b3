"""Draws tokens/s against the delay between tokens, from the JSON file of `serve_load.py`.

    python benchmarks/plot_load.py load.json load.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import LogLocator, NullFormatter

# The label and the colour of each server that `serve_load.py --who` can name.
SERVERS = {
    "fp8": ("graphfence, all in fp8", "#d9902f"),
    "serve": ("graphfence", "#1f5fa8"),
    "transformers": ("transformers serve", "#8a8f98"),
}


def main(results: str, picture: str) -> None:
    run = json.loads(Path(results).read_text())
    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    for who, (label, colour) in SERVERS.items():
        if who not in run:
            continue
        places = [(point["gap_ms"], point["tokens_per_second"]) for point in run[who]]
        axes.plot(*zip(*places, strict=True), marker="o", color=colour, label=label)
        for point, place in zip(run[who], places, strict=True):
            axes.annotate(
                point["clients"], place, (-4, 5), textcoords="offset points", size=8, ha="right"
            )
    axes.set(
        title=f"{run['model']} on {run['hardware']}\nEach point shows its number of clients",
        xlabel="Median delay between tokens, ms",
        ylabel="Output tokens/s",
        xscale="log",
    )
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
