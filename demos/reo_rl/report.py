"""The table, the plot and the result files of `python reo_rl.py`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import reo_rl
from runtime import reporting

OUTCOME_NAME = "outcome-reward RL"  # the row that a REG cut is relative to
# Row name -> for each seed, its `accuracy` at each budget and its mean `tokens`.
Curves = dict[str, list[dict[str, Any]]]


def build_table(curves: Curves, grid: list[int], frontier: Any) -> list[dict]:
    gaps = {
        name: [reo_rl.efficiency_gap(grid, frontier, run["accuracy"]) for run in runs]
        for name, runs in curves.items()
    }
    table = []
    for name, runs in curves.items():
        row = {
            "": name,
            "accuracy": reporting.format_mean_and_std([run["accuracy"][-1] for run in runs]),
            "tokens": reporting.format_mean_and_std([run["tokens"] for run in runs], 1),
            "area": reporting.format_mean_and_std(
                [reo_rl.compute_area(grid, run["accuracy"]) for run in runs], 1
            ),
            "REG": reporting.format_mean_and_std(gaps[name], 1),
        }
        if (baseline := gaps.get(OUTCOME_NAME)) and min(baseline) > 0:
            cuts = [1 - gap / other for gap, other in zip(gaps[name], baseline, strict=True)]
            row["REG cut, by seed"] = ", ".join(f"{cut:.0%}" for cut in cuts)
        table.append(row)
    return table


def plot_frontier(curves: Curves, grid: list[int], frontier: Any, image_path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="token budget", ylabel="accuracy", ylim=(0, 1.02))
    axes.plot(grid, frontier, color="lightgray", lw=6, label="frontier")
    for i, (name, runs) in enumerate(curves.items()):
        accuracy = np.array([run["accuracy"] for run in runs])  # (seeds, budgets)
        axes.plot(grid, accuracy.mean(0), ".-", color=f"C{i}", lw=1, label=name.replace("$", r"\$"))
        axes.fill_between(grid, accuracy.min(0), accuracy.max(0), color=f"C{i}", alpha=0.15, lw=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(image_path, dpi=100)


def write_report(
    options: Any,
    demo_jobs: dict[Any, str],
    curves: Curves,
    grid: list[int],
    published: Any,
    output_directory: Path,
) -> None:
    accuracies = [run["accuracy"] for runs in curves.values() for run in runs]
    frontier = reo_rl.compute_frontier(accuracies) if published is None else published
    table = build_table(curves, grid, frontier)
    print("the frontier is", options.frontier or f"the best of these {len(accuracies)} curves")
    reporting.print_table(table)
    with reporting.report_plot_errors(output_directory / "frontier.png"):
        plot_frontier(curves, grid, frontier, output_directory / "frontier.png")
    reporting.write_json(output_directory / "frontier.json", {"test": [grid, frontier.tolist()]})
    results = {"options": asdict(options), "table": table, "budgets": grid, "curves": curves}
    reporting.write_results(output_directory, results | {"demo_jobs": demo_jobs})
