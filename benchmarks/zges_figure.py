"""Draw docs/zges.png: for each task, its diagnosis beside the accuracy of each method.

python -m benchmarks.zges_figure --diagnoses DIRECTORY... --comparisons DIRECTORY...
"""

import json
import statistics
from pathlib import Path
from typing import Any

import tyro
from matplotlib.figure import Figure

from demos.zges.report import plot_quality

METHODS = ["ZGES", "fixed stopping step", "beam search", "weighted best-of-N", "majority"]


def plot_accuracies(axes: Any, seed_results: list[dict[str, Any]]) -> None:
    labels = []
    for index, name in enumerate(METHODS):
        accuracies = [results[name]["accuracy"] for results in seed_results]
        axes.barh(index, statistics.fmean(accuracies), color="C0" if name == "ZGES" else "0.75")
        axes.plot(accuracies, [index] * len(accuracies), "k.", ms=4)
        axes.text(0.02, index, f"{statistics.fmean(accuracies):.3f}", va="center")
        call_count = statistics.fmean(results[name]["PRM calls"] for results in seed_results)
        labels.append(f"{name}, {call_count:.1f} PRM calls")
    axes.set_yticks(range(len(METHODS)), labels)
    axes.set(xlim=(0, 1), xlabel="test accuracy; a dot is a seed")
    axes.invert_yaxis()


def main(diagnoses: list[Path], comparisons: list[Path], out: Path = Path("docs/zges.png")) -> None:
    """Both lists are output directories of `python zges.py`, one for each task."""
    figure = Figure(figsize=(10, 3 * len(diagnoses)), layout="constrained")
    rows = figure.subplots(len(diagnoses), 2, squeeze=False)
    for (left, right), diagnosis_path, comparison_path in zip(
        rows, diagnoses, comparisons, strict=True
    ):
        diagnosis = json.loads((diagnosis_path / "diagnosis.json").read_text())
        plot_quality(left, diagnosis["qualities"], diagnosis["rewards"])
        left.set(title=f"{diagnosis['options']['demo_task']} (synthetic)")
        plot_accuracies(right, json.loads((comparison_path / "results.json").read_text())["seeds"])
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    tyro.cli(main)
