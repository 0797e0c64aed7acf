"""Tune each method's share of short episodes, on a clip and a seed that no test uses.

python -m benchmarks.lagoon_tuning --motions CLIPS --robot go1.xml

The clip is synthetic: a captured walk, edited to hold out one arm. The score is 1 minus the mean
relative error of the goals, times the rate of episodes with no fall. The winners are
`TUNED_SEEK_FRACTIONS` in demos/lagoon/recipes.py.
"""

import statistics
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
import torch
import tyro

import lagoon
from benchmarks import grid_search
from demos.lagoon.experiment import Experiment
from demos.lagoon.motions import ELBOWS, HIPS, SHOULDERS, WRISTS, Motion
from demos.lagoon.options import Options
from demos.lagoon.pipeline import find_motion
from runtime import reporting

SPACE = {"seek_fraction": (0.6, 1.0)}
VALIDATION_CLIP, VALIDATION_SEED = "walk_slow.npy", 100


def raise_right_arm(motion: Motion) -> Motion:
    """Point the arm ahead from 40% to 85% of the motion, with linear transitions."""
    motion, shoulder = motion.copy(), motion[:, SHOULDERS[1]]
    ahead = np.cross(motion[:, HIPS[0]] - motion[:, HIPS[1]], [0, 1, 0])
    ahead /= np.linalg.norm(ahead, axis=1, keepdims=True)
    blend = np.interp(np.linspace(0, 1, len(motion)), [0.4, 0.45, 0.8, 0.85], [0, 1, 1, 0])
    for joint in ELBOWS[1], WRISTS[1]:
        length = np.linalg.norm(motion[:, joint] - shoulder, axis=1, keepdims=True)
        motion[:, joint] += blend[:, None] * (shoulder + length * ahead - motion[:, joint])
    return motion


def score_trial(method: lagoon.Method, trial: grid_search.Trial, options: Options) -> float:
    experiment = Experiment(options, raise_right_arm(find_motion(options)[1]))
    actor, _ = experiment.train_policy(method, **trial)
    result, *_ = experiment.evaluate_policy(actor, "full model")
    errors = [min(1, abs(result[name] / goal - 1)) for name, goal in experiment.goals.items()]
    return (1 - statistics.fmean(errors)) * (1 - result["falls"])


def main(
    motions: str,
    robot: str,
    steps: int = 1_000_000,
    methods: tuple[lagoon.Method, ...] = get_args(lagoon.Method),
) -> None:
    torch.set_num_threads(1)
    path = str(Path(motions) / VALIDATION_CLIP)
    options = Options(motions=path, robot=robot, steps=steps, episodes=24, seed=VALIDATION_SEED)
    searches = [
        grid_search.search_grid({"method": method}, SPACE, [options], partial(score_trial, method))
        for method in methods
    ]
    for table in grid_search.tabulate_searches(searches).values():
        reporting.print_table(table)


if __name__ == "__main__":
    with reporting.exit_on_input_error():
        tyro.cli(main)
