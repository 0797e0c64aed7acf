"""What the DPO versus PPO benchmarks share: a grid search, and a resumable command."""

import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from demos import commands
from runtime import reporting, resumable
from runtime.resumable import ResumableRun

Trial = dict[str, Any]  # a value for each hyperparameter
Row = dict[str, Any]


@dataclass(frozen=True)
class RunOptions:
    tune: bool = False
    """Search the hyperparameters on the validation seeds, instead of testing the selected ones."""
    seeds: tuple[int, ...] = (0, 1, 2)
    """The test seeds."""
    out: str | None = None
    """An empty or new directory. None is a new one under runs/."""
    resume: bool = False
    """Continue the run in --out, skipping the training runs that it has finished."""

    def validate_values(self) -> None:
        if not self.seeds or not all(0 <= seed < 2**30 for seed in self.seeds):
            raise ValueError(f"--seeds must each be from 0 to {2**30 - 1}, not {self.seeds}")
        if self.tune and self.seeds != RunOptions.seeds:
            raise ValueError("--tune uses the validation seeds: omit --seeds")


def search_grid(
    label: Row,
    space: Mapping[str, Sequence[Any]],
    cases: Sequence[Any],
    score_trial: Callable[[Trial, Any], float],
) -> tuple[Row, list[Row]]:
    """Return a table row for the trial with the best mean score over `cases`, and every score.

    `space` has each hyperparameter's values in ascending order. `label` starts each row.
    """
    trials = [
        dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())
    ]
    records = [
        label | trial | {"scores": [score_trial(trial, case) for case in cases]}
        for trial in tqdm(trials, " ".join(map(str, label.values())))
    ]
    best = max(records, key=lambda record: statistics.fmean(record["scores"]))
    edges = [name for name, values in space.items() if best[name] in (values[0], values[-1])]
    row = label | {name: str(best[name]) for name in space}
    row |= {"validation score": statistics.fmean(best["scores"]), "at an edge": ", ".join(edges)}
    return row, records


def tabulate_searches(searches: Sequence[tuple[Row, list[Row]]]) -> dict[str, Any]:
    trials = [record for _, records in searches for record in records]
    return {"table": [row for row, _ in searches], "trials": trials}


def run_benchmark(
    defaults: RunOptions, compute_results: Callable[[ResumableRun], dict[str, Any]]
) -> None:
    """Parse the flags, print the `table` of the results, and write results.json."""
    torch.set_num_threads(1)  # the models are too small for more
    with reporting.exit_on_input_error():
        options = commands.parse_options(defaults)
        options.validate_values()
        resumable.check_output_directory(options.out, options.resume)
        with ResumableRun(options, changeable_names=["seeds"]) as run:
            results = compute_results(run)
            reporting.print_table(results["table"])
            reporting.write_results(run.directory, results)
