"""DPO, iterative DPO and PPO at a KL of at most 4, as the pairs move away from the policy.

The task is synthetic: see dpo_shift_task.py. No method sees the true reward. DPO trains on the
pairs. Iterative DPO and PPO share a reward model fitted to them, and a budget of samples.

    python -m benchmarks.dpo_shift --tune    select TUNED_SETTINGS, on validation seeds
    python -m benchmarks.dpo_shift           run them on the test seeds
"""

import contextlib
import copy
import functools
import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import dpo
from benchmarks import grid_search
from benchmarks.dpo_shift_task import (
    COMPLETION_LENGTH,
    LexiconTask,
    RewardModel,
    compute_pair_logps,
    sample_prompts,
)
from benchmarks.grid_search import Row, Trial
from benchmarks.synchronous_ppo import make_ppo_config, run_ppo_steps, sample_completions
from runtime import reporting
from runtime.resumable import ResumableRun

MAX_KL, ANGLES = 4.0, (0, 60, 135)
PAIR_COUNT, SAMPLE_BUDGET = 2048, 4096
EPOCHS, BATCH_SIZE, REWARD_MODEL_LR = 2, 32, 1e-3
ROUNDS, SAMPLES_PER_PROMPT, PPO_BATCH_SIZE = 4, 4, 128
EVALUATION_COUNT = 16  # in a run that stays below MAX_KL

# 12 trials for each method, in its own range: at one beta, their KLs differ several times over.
SEARCH_SPACES = {
    "DPO": {"lr": (8e-4, 1.6e-3, 3.2e-3, 6.4e-3), "beta": (0.1, 0.3, 0.6)},
    "iterative DPO": {"lr": (2e-4, 4e-4, 8e-4, 1.6e-3), "beta": (1.0, 3.0, 10.0)},
    "PPO": {"lr": (2e-4, 4e-4, 8e-4, 1.6e-3), "beta": (0.03, 0.06, 0.1)},
}
VALIDATION_SEEDS = (1000, 1001)
# (lr, beta) for each of ANGLES, as --tune selects them.
TUNED_SETTINGS = {
    "DPO": [(0.0016, 0.3), (0.0016, 0.3), (0.0016, 0.6)],
    "iterative DPO": [(0.0008, 10.0), (0.0004, 3.0), (0.0008, 10.0)],
    "PPO": [(0.0004, 0.1), (0.0004, 0.1), (0.0008, 0.1)],
}

Curve = list[dict[str, float]]  # the true reward and the KL at each evaluation
OnStep = Callable[[int], None]  # called after each step, with the number of steps in the run


@dataclass(frozen=True)
class Options(grid_search.RunOptions):
    """DPO, iterative DPO and PPO on synthetic pairs at three distances from the policy."""


class KlLimitReached(Exception):
    pass


class Problem:
    """The pairs of one seed and one angle, and the reward model fitted to them."""

    def __init__(self, task: LexiconTask, seed: int, angle: int) -> None:
        torch.manual_seed(seed * 360 + angle + 1)
        self.task, self.seed, self.angle = task, seed, angle
        self.pairs = task.sample_pairs(angle, PAIR_COUNT)
        self.reward_model = model = RewardModel(task.reference)
        settings = self.make_settings(lr=REWARD_MODEL_LR)
        dpo.train_reward_model(model, model.score_pairs, self.pairs, settings, lambda _: None)
        model.requires_grad_(False)

    def make_settings(self, **trial: Any) -> dpo.Settings:
        return dpo.Settings(**trial, epochs=EPOCHS, batch_size=BATCH_SIZE, seed=self.seed)

    def measure_conditions(self) -> dict[str, float]:
        torch.manual_seed(self.seed)
        task = self.task
        ids, _ = sample_completions(task.reference, sample_prompts(2048), COMPLETION_LENGTH)
        rewards = torch.stack([self.reward_model(ids), task.compute_rewards(ids)])
        return {
            "shift": task.measure_shift(self.angle, self.pairs),
            "reward model's correlation": rewards.corrcoef()[0, 1].item(),
            "optimum": task.compute_max_reward(MAX_KL),
            "optimum at any KL": task.compute_max_reward(math.inf),
        }

    def train_dpo(self, policy: Any, trial: Trial, on_step: OnStep) -> None:
        step_count = EPOCHS * PAIR_COUNT // BATCH_SIZE
        logps, settings = functools.partial(compute_pair_logps, policy), self.make_settings(**trial)
        dpo.train_dpo(policy, logps, self.pairs, settings, lambda _: on_step(step_count))

    def train_iterative_dpo(self, policy: Any, trial: Trial, on_step: OnStep) -> None:
        prompts = sample_prompts(SAMPLE_BUDGET // (ROUNDS * SAMPLES_PER_PROMPT))
        repeated_prompts = prompts.repeat_interleave(SAMPLES_PER_PROMPT, 0)
        step_count = ROUNDS * EPOCHS * len(prompts) // BATCH_SIZE

        def sample_groups() -> list[list[list[int]]]:
            ids, _ = sample_completions(policy, repeated_prompts, COMPLETION_LENGTH)
            return ids[:, 1:].unflatten(0, (len(prompts), -1)).tolist()

        def score_groups(groups: list[list[list[int]]]) -> list[list[float]]:
            ids = torch.cat([repeated_prompts, torch.tensor(groups).flatten(0, 1)], 1)
            return self.reward_model(ids).view(len(prompts), -1).tolist()

        dpo.iterative_dpo(
            policy, functools.partial(compute_pair_logps, policy), prompts.tolist(), sample_groups,
            score_groups, ROUNDS, self.make_settings(**trial), lambda _: on_step(step_count),
        )  # fmt: skip

    def train_ppo(self, policy: Any, trial: Trial, on_step: OnStep) -> None:
        config = make_ppo_config(
            lr=trial["lr"], kl_coef=trial["beta"], steps=SAMPLE_BUDGET // PPO_BATCH_SIZE,
            max_new_tokens=COMPLETION_LENGTH,
        )  # fmt: skip
        sample_batch = functools.partial(sample_prompts, PPO_BATCH_SIZE)
        for _ in run_ppo_steps(policy, config, sample_batch, self.reward_model):
            on_step(config.steps)

    def record_curve(self, method: str, trial: Trial) -> Curve:
        """Train a copy of the reference until its budget ends or its KL exceeds MAX_KL."""
        torch.manual_seed(self.seed)
        policy, step_numbers = copy.deepcopy(self.task.reference), itertools.count(1)
        curve = [self.task.evaluate_policy(policy)]

        def evaluate_if_due(step_count: int) -> None:
            if next(step_numbers) % (step_count // EVALUATION_COUNT) == 0:
                curve.append(self.task.evaluate_policy(policy))
                if curve[-1]["KL"] > MAX_KL:
                    raise KlLimitReached

        with contextlib.suppress(KlLimitReached):
            METHODS[method](self, policy, trial, evaluate_if_due)
        return curve


METHODS = {
    "DPO": Problem.train_dpo,
    "iterative DPO": Problem.train_iterative_dpo,
    "PPO": Problem.train_ppo,
}


def interpolate_reward(curve: Curve, max_kl: float = MAX_KL) -> float:
    """Return the reward where the KL first reaches `max_kl`, or else the last one.

    The KL is convex, so a mixture of the two checkpoints has this reward within `max_kl`.
    """
    for before, after in itertools.pairwise(curve):
        if after["KL"] > max_kl:
            weight = (max_kl - before["KL"]) / (after["KL"] - before["KL"])
            return before["reward"] + weight * (after["reward"] - before["reward"])
    return curve[-1]["reward"]


load_task = functools.cache(LexiconTask)


@functools.cache
def load_problem(seed: int, angle: int) -> Problem:
    return Problem(load_task(seed), seed, angle)


def load_curve(run: ResumableRun, seed: int, angle: int, method: str, trial: Trial) -> Curve:
    name = f"seed {seed}, angle {angle}, {method}, {trial}"
    return run.run_stage(name, lambda: load_problem(seed, angle).record_curve(method, trial))


def load_conditions(run: ResumableRun, seed: int, angle: int) -> dict[str, float]:
    name = f"seed {seed}, angle {angle}"
    return run.run_stage(name, lambda: load_problem(seed, angle).measure_conditions())


def tune_methods(run: ResumableRun) -> dict[str, Any]:
    def search_settings(angle: int, method: str) -> tuple[Row, list[Row]]:
        return grid_search.search_grid(
            {"angle": angle, "method": method}, SEARCH_SPACES[method], VALIDATION_SEEDS,
            lambda trial, seed: interpolate_reward(load_curve(run, seed, angle, method, trial)),
        )  # fmt: skip

    return grid_search.tabulate_searches([search_settings(a, m) for a in ANGLES for m in METHODS])


def plot_rewards(records: list[Row], image_path: Path) -> None:
    from matplotlib.figure import Figure

    def list_means(name: str) -> list[float]:
        return [statistics.fmean(r[name] for r in records if r["angle"] == a) for a in ANGLES]

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(
        xlabel="shift: KL from the pairs' writer to the reference, nats per completion",
        ylabel=f"true reward at a KL of at most {MAX_KL:g}",
        title="Synthetic language. Lines are means, and dots are seeds",
    )
    axes.plot(list_means("shift"), list_means("optimum"), "k:", label="optimum of the true reward")
    for method in METHODS:
        (line,) = axes.plot(list_means("shift"), list_means(method), label=method)
        shifts, rewards = ([record[name] for record in records] for name in ("shift", method))
        axes.scatter(shifts, rewards, s=14, color=line.get_color(), alpha=0.6)
    axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(image_path, dpi=100)


def compare_methods(run: ResumableRun) -> dict[str, Any]:
    records: list[Row] = []
    for angle, seed in tqdm(list(itertools.product(ANGLES, run.options.seeds))):
        curves = {}
        for method in METHODS:
            lr, beta = TUNED_SETTINGS[method][ANGLES.index(angle)]
            curves[method] = load_curve(run, seed, angle, method, {"lr": lr, "beta": beta})
        rewards = {method: interpolate_reward(curve) for method, curve in curves.items()}
        conditions = load_conditions(run, seed, angle)
        records.append({"angle": angle, "seed": seed, **conditions, **rewards, "curves": curves})

    table = []
    for angle in ANGLES:
        by_seed, row = [r for r in records if r["angle"] == angle], Row(angle=angle)
        for name in [*conditions, *METHODS]:
            values = [record[name] for record in by_seed]
            each_seed = f" ({' '.join(f'{v:.2f}' for v in values)})" if name in METHODS else ""
            row[name] = f"{statistics.fmean(values):.2f}{each_seed}"
        table.append(row)
    with reporting.report_plot_errors(image_path := run.directory / "dpo_shift.png"):
        plot_rewards(records, image_path)
    return {"table": table, "runs": records}


if __name__ == "__main__":
    grid_search.run_benchmark(
        Options(), lambda run: tune_methods(run) if run.options.tune else compare_methods(run)
    )
