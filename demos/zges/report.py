"""The tables, plots and JSON files that `python zges.py` writes."""

import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Any

import zges
from runtime import reporting

VERDICTS = {
    True: "ZGES can help",
    False: "The paper's condition for ZGES does not hold",
    None: "Inconclusive, so raise --diagnosis-questions",
}


def plot_steps(searches: dict[str, dict[str, Any]], image_path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    outcomes = list(zip(searches["ZGES"]["step_rewards"], searches["ZGES"]["stopped"], strict=True))
    for i, (history, has_stopped) in enumerate(outcomes[:8]):
        left.plot(range(1, len(history) + 1), history, ".-", color=f"C{i}", lw=1)
        if has_stopped:
            left.plot(len(history), history[-1], "X", color=f"C{i}", ms=11)
    left.set(title="ZGES on the first 8 questions; a cross is a stop", ylabel="mean PRM reward")
    histories = searches["beam search"]["step_rewards"]
    steps = range(1, max(map(len, histories)) + 1)
    means = [statistics.fmean(h[t - 1] for h in histories if len(h) >= t) for t in steps]
    right.plot(steps, means, "o-", label="plain beam search, mean of active searches")
    stops = [len(history) for history, has_stopped in outcomes if has_stopped]
    fractions = [stops.count(t) / len(histories) for t in steps]
    right.bar(steps, fractions, color="C1", label="fraction of questions that ZGES stops here")
    right.set(title="All questions", ylim=(0, 1.05))
    right.legend(loc="upper right")
    for axes in (left, right):
        axes.set(xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(image_path, dpi=100)


def write_comparison(options: Any, repeats: list[dict[str, Any]], output_directory: Path) -> None:
    """`repeats` has, for each seed, what `evaluate_search` returned for each search."""
    results = [
        {name: row for search in searches.values() for name, row in search["results"].items()}
        for searches in repeats
    ]

    def format_cell(name: str, key: str, digits: int) -> str:
        return reporting.format_mean_and_std([result[name][key] for result in results], digits)

    table = [
        {
            "": name,
            "accuracy": format_cell(name, "accuracy", 3),
            "by seed": ", ".join(f"{result[name]['accuracy']:.3f}" for result in results),
            "tokens": format_cell(name, "tokens", 0),
            "PRM calls": format_cell(name, "PRM calls", 1),
            "traces scored": format_cell(name, "traces scored", 1),
        }
        for name in results[0]
    ]
    reporting.print_table(table)
    with reporting.report_plot_errors(output_directory / "steps.png"):
        plot_steps(repeats[0], output_directory / "steps.png")
    content = {"options": asdict(options), "table": table, "seeds": results}
    reporting.write_results(output_directory, content)


def plot_quality(axes: Any, qualities: list[float], rewards: list[float]) -> None:
    from matplotlib.ticker import MaxNLocator

    steps = range(1, len(qualities) + 1)
    axes.plot(steps, rewards, "s-", color="C1", ms=4, label="mean PRM reward")
    axes.plot(steps, qualities, "o-", color="C0", ms=4, label="step quality, from rollouts")
    axes.set(xlabel="step of plain beam search", ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(loc="lower left")


def write_diagnosis(options: Any, diagnosis: zges.Diagnosis, output_directory: Path) -> None:
    from matplotlib.figure import Figure

    curves = enumerate(zip(diagnosis.qualities, diagnosis.rewards, strict=True), 1)
    reporting.print_table(
        [{"step": str(t), "quality": f"{q:.3f}", "PRM reward": f"{r:.3f}"} for t, (q, r) in curves]
    )
    for label, (value, low, high) in {
        f"rise to the peak at step {diagnosis.peak_step}": diagnosis.rise,
        "decline after the peak": diagnosis.decline,
        "correlation of quality and reward": diagnosis.correlation,
    }.items():
        print(f"{label}: {value:.2f} (95% interval {low:.2f} to {high:.2f})")
    print(f"{VERDICTS[diagnosis.can_help]}: {diagnosis.reason}.")
    with reporting.report_plot_errors(output_directory / "quality.png"):
        figure = Figure(figsize=(6, 3.8), layout="constrained")
        plot_quality(figure.subplots(), diagnosis.qualities, diagnosis.rewards)
        figure.savefig(output_directory / "quality.png", dpi=100)
    path = output_directory / "diagnosis.json"
    reporting.write_json(path, {"options": asdict(options), **asdict(diagnosis)})
    print(f"wrote {path}")
