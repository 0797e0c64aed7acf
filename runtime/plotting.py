"""Plot the learning curves of one run, or of several on the same axes.

python -m runtime.plotting runs/a runs/b --x seconds --out compare.png
python -m runtime.plotting runs/a --timeline 5 10
"""

import argparse
import functools
from pathlib import Path
from typing import Any

from runtime.progress import show_elapsed_time
from runtime.storage import read_records

# For each panel: its title, its log file, and the columns plotted as a solid and a dashed line.
PANELS = [
    ("Training reward", "metrics.jsonl", ["reward", "unfiltered_reward"]),
    ("Held-out reward", "evals.jsonl", ["reward"]),
    ("Completion length, tokens", "metrics.jsonl", ["length"]),
    ("Entropy, nats", "metrics.jsonl", ["entropy"]),
    ("Age in steps: mean, max (dashed)", "metrics.jsonl", ["age_mean", "age_max"]),
    ("Idle fraction: trainer, rollout (dashed)", "metrics.jsonl", ["trainer_idle", "rollout_idle"]),
]


def plot_curves(
    run_directories: list[Path],
    image_path: Path,
    x_column: str = "step",
    image_format: str | None = None,
) -> None:
    """Without `image_format`, the suffix of `image_path` decides it."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    read_cached = functools.cache(read_records)  # several panels share a log
    # The constrained layout renders the figure twice, and is only needed to fit a legend.
    figure = Figure(figsize=(12, 6), layout="constrained" if len(run_directories) > 1 else None)
    if len(run_directories) == 1:
        figure.subplots_adjust(left=0.05, right=0.99, bottom=0.08, top=0.95, hspace=0.35)
    for axes, (title, log_name, columns) in zip(figure.subplots(2, 3).flat, PANELS, strict=True):
        for i, directory in enumerate(run_directories):
            records = read_cached(directory / log_name)
            for column, line_style in zip(columns, ["-", "--"], strict=False):
                plot_column(axes, records, x_column, column, linestyle=line_style, color=f"C{i}")
            if len(run_directories) == 1 and columns[0] == "reward":
                plot_reward_parts(axes, records, x_column)
        axes.set(title=title, xlabel=x_column)
        axes.grid(alpha=0.3)
    if len(run_directories) > 1:
        lines = [Line2D([], [], color=f"C{i}") for i in range(len(run_directories))]
        legend = figure.legend(
            lines, map(str, run_directories), loc="outside lower center", ncols=3
        )
        for text in legend.get_texts():
            text.set_parse_math(False)  # a $ in a directory name does not start mathtext
    figure.savefig(image_path, dpi=100, format=image_format)


def plot_column(axes: Any, records: list[dict], x_column: str, column: str, **style: Any) -> None:
    records = [record for record in records if record.get(column) is not None]
    xs, ys = [record[x_column] for record in records], [record[column] for record in records]
    axes.plot(xs, ys, marker="o" if len(xs) < 20 else "", **style)


def plot_reward_parts(axes: Any, records: list[dict], x_column: str) -> None:
    """Add a curve for each named part, and mark the steps that had no gradient."""
    columns = dict.fromkeys(name for r in records for name in r if name.startswith("reward/"))
    for i, column in enumerate(columns, 1):
        plot_column(axes, records, x_column, column, color=f"C{i}", linewidth=1, label=column)
    if idle_records := [record for record in records if record.get("grad_norm") == 0]:
        xs, ys = ([r[column] for r in idle_records] for column in (x_column, "reward"))
        axes.plot(xs, ys, "kx", label="no gradient")
    if columns or idle_records:
        for text in axes.legend(fontsize="small", loc="upper left").get_texts():
            text.set_parse_math(False)


def plot_timeline(run_directory: Path, image_path: Path, first_step: int, last_step: int) -> None:
    """Plot when each logged group was generated and trained on, colored by its step."""
    from matplotlib.figure import Figure

    step_records = [
        r
        for r in read_records(run_directory / "metrics.jsonl")
        if first_step <= r["step"] <= last_step
    ]
    samples = read_records(run_directory / "samples.jsonl")
    groups = {
        s["position"]: s for s in samples if first_step <= s["step"] <= last_step and "span" in s
    }
    if not groups:
        raise ValueError(
            f"{run_directory} has logged no group's times in steps {first_step} to {last_step}"
        )
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    rollout_axes, trainer_axes = figure.subplots(2, sharex=True, height_ratios=[6, 1])
    for row_index, group in groups.items():
        rollout_axes.plot(group["span"], [row_index] * 2, color=f"C{group['step'] % 10}", lw=3)
    for record in step_records:
        end_time, duration = record["seconds"] - record["publish_seconds"], record["train_seconds"]
        bar = trainer_axes.barh(
            0, duration, left=end_time - duration, color=f"C{record['step'] % 10}"
        )
        trainer_axes.bar_label(bar, [f"step {record['step']}"], label_type="center", color="white")
        rollout_axes.axvline(record["seconds"], color="grey", ls=":")
    rollout_axes.set(ylabel="generating: group", title="Dotted lines are weight updates")
    trainer_axes.set(ylabel="training", xlabel="seconds", yticks=[])
    figure.savefig(image_path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description="Plot the learning curves of one or more runs.")
    parser.add_argument("runs", nargs="+", type=Path, help="output directories of runs")
    parser.add_argument("--x", choices=["step", "seconds"], default="step")
    parser.add_argument("--out", type=Path, default=Path("curves.png"), help="the image to write")
    parser.add_argument(
        "--timeline", nargs=2, type=int, metavar=("FIRST", "LAST"),
        help="plot when these steps of one run were generated and trained on",
    )  # fmt: skip
    args = parser.parse_args()
    if args.timeline and len(args.runs) > 1:
        parser.error("--timeline is for one run")
    for directory in args.runs:
        if not any((directory / log_name).is_file() for _, log_name, _ in PANELS):
            parser.error(f"{directory} has no metrics.jsonl")
    try:
        with show_elapsed_time("plotting"):
            if args.timeline:
                plot_timeline(args.runs[0], args.out, *args.timeline)
            else:
                plot_curves(args.runs, args.out, args.x)
    except (OSError, ValueError) as error:
        parser.error(f"could not plot {args.out}: {error}")
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
