"""The three factors of "Is DPO Superior to PPO?", added one at a time, on a synthetic task.

A two-layer transformer sorts eight digits. As in the paper's code task the reward is 10 or 0, and
there is a critic, a KL coefficient of 0.1, 4 minibatches and no staleness. Every run samples the
same number of completions, and each row has its own learning rate.

    python -m benchmarks.ppo_factors --tune    select TUNED_LRS, on a validation seed
    python -m benchmarks.ppo_factors           run them on the test seeds
"""

import copy
import functools
import statistics
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from tqdm import tqdm

from benchmarks import grid_search
from benchmarks.synchronous_ppo import (
    build_tiny_model,
    compute_distributions,
    make_ppo_config,
    run_ppo_steps,
    select_token_logps,
)
from runtime.config import check_ranges
from runtime.resumable import ResumableRun

DIGIT_COUNT, SEPARATOR = 8, 10  # the tokens are the ten digits and the separator
INITIAL_ACCURACY, CORRECT_REWARD = 0.1, 10.0
PPO_SEED_OFFSET, TEST_SEED_OFFSET = 2**31, 2**30  # so that each phase samples other lists

# Each row's batch size, `normalise` and `reference_ema`.
FACTORS: dict[str, tuple[int, Literal["none", "batch"], float]] = {
    "PPO, batch 32": (32, "none", 0.0),
    "+ advantage normalisation": (32, "batch", 0.0),
    "+ large batch, 256": (256, "batch", 0.0),
    "+ moving reference, 0.1": (256, "batch", 0.1),
}
SEARCH_SPACE = {"lr": (5e-5, 1e-4, 2e-4, 4e-4, 8e-4)}
VALIDATION_SEEDS = (1000,)
TUNED_LRS = dict(zip(FACTORS, (1e-4, 1e-4, 4e-4, 4e-4), strict=True))


@dataclass(frozen=True)
class Options(grid_search.RunOptions):
    """PPO's three factors on a synthetic sorting task."""

    answers: int = 7680
    """Completions that each run samples."""
    lr: float | None = None
    """One learning rate for every row. None is each row's tuned one."""

    def validate_values(self) -> None:
        super().validate_values()
        largest_batch_size = max(batch_size for batch_size, _, _ in FACTORS.values())
        check_ranges(self, {largest_batch_size: "answers", 0: "lr"})
        if self.tune and self.lr is not None:
            raise ValueError("--tune searches the learning rate: omit --lr")


def sample_prompts(count: int) -> Tensor:
    digits = torch.randint(10, (count, DIGIT_COUNT))
    return torch.cat([digits, torch.full((count, 1), SEPARATOR)], 1)


def append_solutions(prompts: Tensor) -> Tensor:
    return torch.cat([prompts, prompts[:, :DIGIT_COUNT].sort().values], 1)


def compute_rewards(ids: Tensor) -> Tensor:
    return CORRECT_REWARD * (ids == append_solutions(ids[:, :-DIGIT_COUNT])).all(1)


def compute_solution_logps(model: Any, prompts: Tensor) -> Tensor:
    ids = append_solutions(prompts)
    return select_token_logps(compute_distributions(model, ids, DIGIT_COUNT), ids).sum(1)


@functools.cache
def pretrain_model(seed: int) -> Any:
    """Train on solutions only until the model samples INITIAL_ACCURACY of them."""
    torch.manual_seed(seed)
    model = build_tiny_model(SEPARATOR + 1, layer_count=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    while True:
        logps = compute_solution_logps(model, sample_prompts(64))
        if logps.exp().mean() >= INITIAL_ACCURACY:
            return model
        (-logps.mean()).backward()
        optimizer.step()
        optimizer.zero_grad()


def train_policy(row_name: str, lr: float, sample_budget: int, seed: int) -> list[float]:
    """Return the probability of sampling the solution of a new list, before and after PPO."""
    batch_size, normalise, reference_ema = FACTORS[row_name]
    config = make_ppo_config(
        lr=lr, steps=sample_budget // batch_size, max_new_tokens=DIGIT_COUNT,
        normalise=normalise, reference_ema=reference_ema,
    )  # fmt: skip
    reference = pretrain_model(seed)
    policy = copy.deepcopy(reference)
    torch.manual_seed(seed + PPO_SEED_OFFSET)
    for _ in run_ppo_steps(policy, config, lambda: sample_prompts(batch_size), compute_rewards):
        pass
    torch.manual_seed(seed + TEST_SEED_OFFSET)
    prompts = sample_prompts(1000)
    with torch.no_grad():
        return [compute_solution_logps(m, prompts).exp().mean().item() for m in (reference, policy)]


def load_accuracies(run: ResumableRun, row_name: str, lr: float, seed: int) -> list[float]:
    train = functools.partial(train_policy, row_name, lr, run.options.answers, seed)
    return run.run_stage(f"{row_name}, lr {lr}, seed {seed}", train)


def tune_learning_rates(run: ResumableRun) -> dict[str, Any]:
    def score_trial(row_name: str, trial: grid_search.Trial, seed: int) -> float:
        return load_accuracies(run, row_name, trial["lr"], seed)[1]

    return grid_search.tabulate_searches([
        grid_search.search_grid(
            {"": name}, SEARCH_SPACE, VALIDATION_SEEDS, functools.partial(score_trial, name)
        )
        for name in FACTORS
    ])  # fmt: skip


def compare_factors(run: ResumableRun) -> dict[str, Any]:
    table = []
    for name in FACTORS:
        lr = TUNED_LRS[name] if run.options.lr is None else run.options.lr
        accuracies = [
            load_accuracies(run, name, lr, seed) for seed in tqdm(run.options.seeds, name)
        ]
        before, after = zip(*accuracies, strict=True)
        table.append({
            "": name,
            "lr": f"{lr:g}",
            "before": statistics.fmean(before),
            "after, by seed": ", ".join(f"{accuracy:.3f}" for accuracy in after),
            "mean": statistics.fmean(after),
        })  # fmt: skip
    return {"table": table}


if __name__ == "__main__":
    grid_search.run_benchmark(
        Options(),
        lambda run: tune_learning_rates(run) if run.options.tune else compare_factors(run),
    )
