"""Tune DPO and PPO on the 8 x 8 grid of `python dpo.py`, with the same trials for both.

The score is the probability of the best completion, on validation seeds.

    python -m benchmarks.dpo_grid_tuning
"""

import itertools
from functools import partial
from typing import Any

import torch
import tyro
from tqdm import tqdm

from benchmarks import grid_search
from demos.dpo.preference_grid import GridProblem, GridSettings
from runtime import reporting

SEARCH_SPACE: dict[str, Any] = {
    "lr": (3e-4, 1e-3, 3e-3, 1e-2),
    "beta": (0.01, 0.1, 1.0),
    "initial_beta": (None, 3.0, 30.0),
}
VALIDATION_SEEDS = range(1000, 1008)
PAIRS_PER_PROMPT = (2, 4)  # with 6, both methods are at the maximum without tuning
METHODS = {"DPO": GridProblem.train_dpo, "PPO": GridProblem.train_ppo}


def score_trial(method: str, trial: grid_search.Trial, problem: GridProblem) -> float:
    return METHODS[method](problem, GridSettings(**trial)).diag().mean().item()


def main(out: str | None = None) -> None:
    torch.set_num_threads(1)
    output_directory = reporting.create_output_directory(out)
    cases = list(itertools.product(VALIDATION_SEEDS, PAIRS_PER_PROMPT))
    problems = [GridProblem(*case) for case in tqdm(cases, "reward models")]
    results = grid_search.tabulate_searches([
        grid_search.search_grid({"method": m}, SEARCH_SPACE, problems, partial(score_trial, m))
        for m in METHODS
    ])  # fmt: skip
    reporting.print_table(results["table"])
    reporting.write_results(output_directory, results)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
