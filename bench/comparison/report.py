"""The results as a table, as JSON and as a plot."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from comparison.rows import Results, Row
from comparison.workloads import Samples


def _spread(samples: Sequence[float]) -> str:
    digits = 0 if max(samples) >= 1000 else 3 if max(samples) < 10 else 1
    median = f"{statistics.median(samples):.{digits}f}"
    if len(samples) == 1:
        return median
    return f"{median} ({min(samples):.{digits}f} to {max(samples):.{digits}f})"


def figures(samples: Samples) -> str:
    return ", ".join(f"{_spread(values)} {quantity}" for quantity, values in samples.items())


def table(rows: Sequence[Row], results: Results) -> str:
    lines = [["row", "median of", "measured", "against", "ratio", "target", ""]]
    for row in rows:
        sides = [
            f"{side.runner} {_spread(results[side])}" if side in results else ""
            for side in row.sides
        ]
        verdict = ["", row.target, ""]
        if (ratio := row.ratio(results)) is not None:
            verdict = [f"{ratio:.3f}", row.target, "met" if row.is_met(ratio) else "MISSED"]
        lines.append([row.name, row.quantity, *sides, *verdict])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def summary(rows: Sequence[Row], results: Results) -> dict[str, Any]:
    ratios = {row: ratio for row in rows if (ratio := row.ratio(results)) is not None}
    return {
        "ratios": {row.name: ratio for row, ratio in ratios.items()},
        "met": {row.name: row.is_met(ratio) for row, ratio in ratios.items()},
        "rows": {
            row.name: {
                "quantity": row.quantity,
                "target": row.target,
                **{
                    side.runner: {"median": statistics.median(samples), "samples": samples}
                    for side in row.sides
                    if (samples := results.get(side))
                },
            }
            for row in rows
        },
    }


def plot(rows: Sequence[Row], results: Results, title: str, path: Path) -> None:
    """A bar for each ratio. Its whisker pairs one side's least sample with the other's most."""
    # It takes a second to import, which a run without a plot should not pay.
    from matplotlib.figure import Figure

    ratios = {row: ratio for row in rows if (ratio := row.ratio(results)) is not None}
    figure = Figure(figsize=(9, 1.5 + 0.45 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for place, (row, ratio) in enumerate(ratios.items()):
        subject, baseline = (results[side] for side in row.sides)
        low, high = min(subject) / max(baseline), max(subject) / min(baseline)
        color = "tab:blue" if row.is_met(ratio) else "tab:orange"
        axes.barh(place, ratio, 0.6, color=color, xerr=[[ratio - low], [high - ratio]])
        target = row.least or row.most
        axes.vlines(target, place - 0.45, place + 0.45, color="black", linestyle="dotted")
        axes.annotate(f"  {ratio:.2f}", (max(high, target), place), va="center")
    labels = [f"{row.name}: {row.subject} / {row.baseline}" for row in ratios]
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(title=title, xlabel="ratio of medians (dotted: the target; orange: missed)")
    figure.savefig(path)
