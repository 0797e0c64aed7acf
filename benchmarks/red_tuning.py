"""Tune RED and its baselines on validation games, with six trials for each.

    python -m benchmarks.red_tuning

Four trials choose the learning rate, and two more the method's weight. RL has no weight, and tries
six learning rates. A trial's score is the mean of three percentages: wins under the empty command,
wins under the oracle, and obedience to bad orders. RL's is the first alone, as it does not try to
obey.
"""

import functools
import statistics
from dataclasses import dataclass, replace
from typing import Any

import torch

import red
from benchmarks import grid_search
from benchmarks.grid_search import Row, Trial
from demos.red import main, methods, rts
from demos.red.demonstrations import generate_demonstrations
from demos.red.evaluation import Evaluator
from runtime.resumable import ResumableRun

VALIDATION_SEED = 100  # the reported seeds are 0, 1 and 2
LEARNING_RATES = (2e-3, 4e-3, 8e-3, 1.6e-2)
RL_LEARNING_RATES = (1e-3, *LEARNING_RATES, 3.2e-2)
# The middle weight is used while the learning rate is chosen.
WEIGHTS = {
    "RED": ("own_ratio", (0.5, 1.0, 2.0)),
    "Joint": ("beta", (0.03, 0.1, 0.3)),
    "IRL": ("irl_weight", (0.003, 0.01, 0.03)),
}


@dataclass(frozen=True)
class Options(grid_search.RunOptions):
    """Tune RED and its baselines."""

    tune: bool = True
    """This command only tunes: `python red.py --full --seeds 3` is the test."""


def prepare_validation(encoder_name: str) -> tuple[red.Policy, red.Steps, Evaluator]:
    """Return an untrained policy, its training steps, and an evaluator on validation games."""
    data_seed, _, evaluation_seed = methods.derive_seeds(VALIDATION_SEED)
    demonstrations, _ = generate_demonstrations(main.Options.synthetic_games, data_seed)
    encoder = methods.load_encoder(encoder_name)
    policy, train, validation = methods.build_policy(demonstrations, encoder, VALIDATION_SEED)
    make_games = functools.partial(rts.Games, main.Options.test_games, evaluation_seed)
    return policy, train, Evaluator(make_games, policy.spell, demonstrations, validation)


def tune_methods(run: ResumableRun) -> dict[str, Any]:
    cloned, train, evaluator = prepare_validation(main.Options.encoder)
    _, train_seed, _ = methods.derive_seeds(VALIDATION_SEED)

    def clone_policy() -> dict[str, torch.Tensor]:
        return red.behaviour_cloning(cloned, train, red.Settings()).state_dict()

    cloned.load_state_dict(run.run_stage("BC", clone_policy))

    def run_trial(name: str, trial: Trial) -> list[float]:
        torch.manual_seed(VALIDATION_SEED)
        games = rts.Games(main.Options.batch_games, train_seed)
        policy = methods.METHODS[name](cloned, train, games, replace(red.Settings(), **trial))
        scores = [
            evaluator.measure_wins(policy),
            evaluator.measure_scripted_wins(policy, rts.COUNTER.take),
            float(evaluator.measure_obedience(policy, rts.LOSING_UNIT.take).mean()),
        ]
        print(
            name,
            trial,
            "no command {:.1f}, oracle {:.1f}, obeys {:.1f}".format(*scores),
            flush=True,
        )
        return scores

    def score_trial(trial: Trial, name: str) -> float:
        scores = run.run_stage(f"{name} {trial}", lambda: run_trial(name, trial))
        return scores[0] if name == "RL" else statistics.fmean(scores)

    def search_space(name: str, **space: tuple[float, ...]) -> tuple[Row, list[Row]]:
        return grid_search.search_grid({"method": name}, space, [name], score_trial)

    searches = [search_space("RL", lr=RL_LEARNING_RATES)]
    for name, (weight_name, weights) in WEIGHTS.items():
        lr_row, lr_records = search_space(name, lr=LEARNING_RATES, **{weight_name: weights[1:2]})
        lr = float(lr_row["lr"])
        row, records = search_space(name, lr=(lr,), **{weight_name: weights})
        edges = {"lr": lr_row, weight_name: row}  # each from the search that varied it
        row["at an edge"] = ", ".join(k for k in edges if k in edges[k]["at an edge"].split(", "))
        searches.append((row, lr_records + records[::2]))
    return grid_search.tabulate_searches(searches)


if __name__ == "__main__":
    grid_search.run_benchmark(Options(), tune_methods)
