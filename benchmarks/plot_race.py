"""Draws the results of `race.py --json`, a panel for each: every engine's share of the machine's limit."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

COLOURS = ("tab:blue", "0.35", "0.58", "0.8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="each file's stem is its panel's title")
    parser.add_argument("--plot", type=Path, default=Path("race.png"))
    args = parser.parse_args()

    figure = Figure(figsize=(5.5 * len(args.results), 3.1), layout="constrained")
    panels = figure.subplots(1, len(args.results), sharey=True, squeeze=False)[0]
    for axes, path in zip(panels, args.results, strict=True):
        rows = {name: row for name, row in json.loads(path.read_text()).items() if "limit" in row}
        engines = [name for name in next(iter(rows.values())) if name != "limit"]
        for index, engine in enumerate(engines):
            places = [place + 0.84 * ((index + 0.5) / len(engines) - 0.5) for place in range(len(rows))]
            shares = [100 * row[engine] / row["limit"] for row in rows.values()]
            axes.bar(places, shares, 0.84 / len(engines), label=engine, color=COLOURS[index % len(COLOURS)])
        axes.set_xticks(range(len(rows)), list(rows))
        axes.set_title(path.stem)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("% of the machine's limit")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
