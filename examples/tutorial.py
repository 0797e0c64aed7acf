"""Run one lesson of docs/tutorial.md, print its figures and save its picture.

python -m examples.tutorial clip
"""

import itertools
import statistics
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro
from matplotlib.figure import Figure
from tqdm import tqdm

from examples import losses, minimal

Lesson = Literal[
    "reinforce", "baseline", "clip", "overlap", "staleness", "decoupled", "interruption"
]
LEARNING_RATES, PLOTTED_LR, SEEDS = (0.01, 0.03, 0.1, 0.3, 1.0), 0.1, range(3)
LOSS_STEPS, PROCESS_STEPS = 50, 16

train_reinforce = partial(losses.train_policy, losses.compute_reinforce_loss)
train_baseline = partial(losses.train_policy, losses.compute_baseline_loss)
train_unclipped = partial(losses.train_policy, losses.compute_unclipped_loss, updates_per_step=8)
train_ppo = partial(losses.train_policy, losses.compute_ppo_loss, updates_per_step=8)
train_decoupled = partial(losses.train_policy, losses.compute_decoupled_loss, updates_per_step=8)
COMPARISONS: dict[str, dict[str, Any]] = {
    "reinforce": {"REINFORCE": train_reinforce},
    "baseline": {"REINFORCE": train_reinforce, "group baseline": train_baseline},
    "clip": {"1 update": train_baseline, "8 updates": train_unclipped, "8, clipped": train_ppo},
    "staleness": {f"PPO, age {age}": partial(train_ppo, age=age) for age in (0, 4, 16)},
    "decoupled": {
        "PPO, age 0": train_ppo,
        "PPO, age 16": partial(train_ppo, age=16),
        "decoupled, age 16": partial(train_decoupled, age=16),
    },
}


def compare_losses(figure: Figure, methods: dict[str, Any], steps: int) -> None:
    """Plot every seed. The right panel has every learning rate, since rankings depend on it."""
    left, right = figure.subplots(1, 2, sharey=True)
    for index, (name, train) in enumerate(methods.items()):
        runs = tqdm(list(itertools.product(LEARNING_RATES, SEEDS)), name, leave=False)
        accuracies = np.array([train(lr=lr, steps=steps, seed=seed) for lr, seed in runs])
        accuracies = accuracies.reshape(len(LEARNING_RATES), len(SEEDS), steps)
        curves, finals = accuracies[LEARNING_RATES.index(PLOTTED_LR)], accuracies[..., -1]
        left.plot(range(1, steps + 1), curves.T, f"C{index}", linewidth=1)
        right.plot(LEARNING_RATES, finals, f"C{index}.")
        right.plot(LEARNING_RATES, finals.mean(1), f"C{index}", label=name)
        cells = (f"{lr}: {a:.2f}" for lr, a in zip(LEARNING_RATES, finals.mean(1), strict=True))
        print(f"{name:18} final accuracy by learning rate ", "  ".join(cells))
    left.set(xlabel=f"step, at a learning rate of {PLOTTED_LR}", ylabel="accuracy", ylim=(0, 1.03))
    right.set(xlabel=f"learning rate, after {steps} steps", xscale="log")
    right.legend()


def compare_overlap(figure: Figure, steps: int) -> None:
    """Plot when each group was generated, above when its step was trained, in the same color."""
    for axes, staleness in zip(figure.subplots(2, sharex=True), (0, 2), strict=True):
        history = minimal.run_training(minimal.Options(staleness, steps=steps))
        origin = min(group.start_time for group in history[0].batch)
        for index, step in enumerate(history):
            times = np.array([(group.start_time, group.end_time) for group in step.batch]) - origin
            rows, color = 1 + index % 3 + np.arange(len(times)) / 10, f"C{index % 10}"
            axes.hlines(rows, *times.T, color, linewidth=1)
            axes.hlines(0, step.start_time - origin, step.end_time - origin, color, linewidth=9)
        seconds = history[-1].end_time - origin
        busy_share = sum(step.end_time - step.start_time for step in history) / seconds
        print(f"staleness {staleness}: {seconds:.2f} s, of which {busy_share:.0%} training")
        axes.set_yticks([0, 2.3], ["training", "generation"])
        axes.set(title=f"staleness {staleness}", ylim=(-0.6, 4))
    axes.set(xlabel="seconds")


def compare_interruption(figure: Figure, steps: int) -> None:
    """Plot one completion of each trained group, with each token colored by its age."""
    for axes, interrupt in zip(figure.subplots(1, 2), (False, True), strict=True):
        history = minimal.run_training(minimal.Options(2, interrupt, steps))
        ages = [
            [version - sampled_version for sampled_version in group.samples[0].versions]
            for version, step in enumerate(history)
            for group in step.batch
        ]
        seconds = history[-1].end_time - min(group.start_time for group in history[0].batch)
        mean_age = statistics.fmean(itertools.chain(*ages))
        mixed_share = statistics.fmean(len(set(row)) > 1 for row in ages)
        title = "with interruption" if interrupt else "without interruption"
        print(f"{title}: {seconds:.2f} s, mean age {mean_age:.2f}, {mixed_share:.0%} mix versions")
        columns = list(itertools.zip_longest(*ages, fillvalue=np.nan))  # (tokens, groups)
        image = axes.imshow(columns, vmin=0, vmax=5, aspect="auto", origin="lower")
        axes.set(title=title, xlabel="groups, in training order", ylabel="token position")
    figure.colorbar(image, label="age in versions")


def run_lesson(lesson: Lesson, /, out: Path = Path("runs/tutorial")) -> None:
    """Run one lesson of docs/tutorial.md, and save its picture in the directory `out`."""
    torch.set_num_threads(1)
    out.mkdir(parents=True, exist_ok=True)
    figure = Figure(figsize=(9, 3), layout="constrained")
    if lesson in COMPARISONS:
        compare_losses(figure, COMPARISONS[lesson], LOSS_STEPS)
    elif lesson == "overlap":
        compare_overlap(figure, PROCESS_STEPS)
    else:
        compare_interruption(figure, PROCESS_STEPS)
    figure.savefig(out / f"{lesson}.png", dpi=90)
    print(f"wrote {out / lesson}.png")


if __name__ == "__main__":
    tyro.cli(run_lesson)
