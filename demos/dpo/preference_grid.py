"""The two small problems of "Is DPO Superior to PPO?": its counterexample and its 8 x 8 grid.

In the grid there are 8 prompts and 8 completions, and the best for prompt k is k. The paper gives
no sizes, reference or step counts, so those here are this project's, and the match is qualitative.
"""

import copy
import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

import dpo
from runtime import reporting
from runtime.resumable import ResumableRun
from trainer import decoupled_ppo_loss, normalize_advantages

SIZE = 8
BETA = 0.1  # of the counterexample
PAIRS_PER_PROMPT = (2, 4, 6)  # the best completion beats this many of the other seven
PLOTTED_PAIR_COUNT = 2
STEPS = 400  # optimizer steps of DPO, of PPO and of the reward model
REWARD_MODEL_LR, PPO_EPOCHS = 1e-3, 4


@dataclass(frozen=True)
class GridSettings:
    lr: float
    beta: float
    initial_beta: float | None = None  # it decays geometrically to `beta`. None is a constant beta

    def list_betas(self, step_count: int) -> list[float]:
        ratio = (self.initial_beta or self.beta) / self.beta
        return (self.beta * ratio ** torch.linspace(1, 0, step_count)).tolist()


# Selected by `python -m benchmarks.dpo_grid_tuning`.
TUNED_SETTINGS = {"DPO": GridSettings(1e-2, 0.1), "PPO": GridSettings(1e-2, 0.01, 30.0)}


def evaluate_counterexample() -> list[dict[str, Any]]:
    """One prompt, three completions, and one pair: the first beats the second."""
    reference = torch.tensor([0.5, 0.5, 0.0])
    reward = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.Adam([reward], lr=0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        dpo.bradley_terry_loss(reward[0], reward[1]).backward()
        optimizer.step()
    policies = {
        "reference": reference,
        "a minimiser of the DPO loss": torch.tensor([0.1, 0.0, 0.9]),
        "the RL optimum of a fitted reward": (reference.log() + reward.detach() / BETA).softmax(0),
    }
    rows = []
    for name, p in policies.items():
        loss = dpo.dpo_loss(p[0].log(), p[1].log(), reference[0].log(), reference[1].log(), BETA)
        kl = (p * (p / reference).log())[p > 0].sum()
        columns = {f"p(y{i})": probability for i, probability in enumerate(p.tolist(), 1)}
        rows.append({"policy": name, **columns, "DPO loss": abs(loss.item()), "KL": kl.item()})
    return rows


class Table(nn.Module):
    """An MLP on one-hot prompts, whose weights all prompts share. It returns (8, 8) outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(SIZE, 64), nn.ReLU(), nn.Linear(64, SIZE))

    def forward(self) -> Tensor:
        return self.layers(torch.eye(SIZE))


def ignore_log(metrics: dict[str, float]) -> None:
    pass


class GridProblem:
    """One seed's pairs, its reference policy, and a reward model fitted to the pairs."""

    def __init__(self, seed: int, pairs_per_prompt: int) -> None:
        torch.manual_seed(seed)
        rejected = (1 - torch.eye(SIZE)).multinomial(pairs_per_prompt)  # (8, pairs_per_prompt)
        self.seed, self.covered = seed, torch.eye(SIZE).scatter(1, rejected, 1).bool()
        self.pairs = [
            dpo.Pair([x, x], [x, y], 1) for x in range(SIZE) for y in rejected[x].tolist()
        ]
        self.reference, reward_model = Table(), Table()
        self.logp_ref = self.reference().log_softmax(1).detach()
        self.fit_pairs(reward_model, REWARD_MODEL_LR, reward_model)
        self.rewards = reward_model().detach()

    def fit_pairs(self, model: Table, lr: float, compute_rewards: Callable[[], Tensor]) -> None:
        """Minimize the Bradley-Terry loss of (8, 8) rewards, with one call per update."""
        prompts, completions = torch.tensor([[p.chosen, p.rejected] for p in self.pairs]).unbind(2)

        def compute_loss(indices: list[int]) -> Tensor:  # every batch has all pairs
            return dpo.bradley_terry_loss(*compute_rewards()[prompts, completions].T)

        settings = dpo.Settings(lr=lr, epochs=STEPS, batch_size=len(self.pairs))
        dpo.minimize_loss(
            model, self.pairs, compute_loss, settings, ignore_log, None, lambda _: None
        )

    def train_dpo(self, settings: GridSettings) -> Tensor:
        """Return the (8, 8) probabilities of the trained policy."""
        policy, betas = copy.deepcopy(self.reference), iter(settings.list_betas(STEPS))
        self.fit_pairs(
            policy, settings.lr, lambda: next(betas) * (policy().log_softmax(1) - self.logp_ref)
        )
        return policy().softmax(1).detach()

    def train_ppo(self, settings: GridSettings) -> Tensor:
        """Return the (8, 8) probabilities of the trained policy."""
        policy, generator = copy.deepcopy(self.reference), torch.Generator().manual_seed(self.seed)
        optimizer = torch.optim.Adam(policy.parameters(), settings.lr, fused=True)
        for beta in settings.list_betas(STEPS // PPO_EPOCHS):
            old = policy().log_softmax(1).detach()
            completions = old.exp().multinomial(
                64, replacement=True, generator=generator
            )  # (8, 64)
            returns = (self.rewards - beta * (old - self.logp_ref)).gather(1, completions)
            advantages = torch.stack([normalize_advantages(group) for group in returns])
            logp_old = old.gather(1, completions)
            for _ in range(PPO_EPOCHS):
                logp = policy().log_softmax(1).gather(1, completions)
                optimizer.zero_grad()
                decoupled_ppo_loss(logp, logp_old, logp_old, advantages, clip=0.2).mean().backward()
                optimizer.step()
        return policy().softmax(1).detach()


def run_grid_experiment(seed: int, pairs_per_prompt: int) -> dict[str, Tensor]:
    """Return the cells that the pairs cover, each policy and the fitted reward. All are (8, 8)."""
    problem, ppo_settings = GridProblem(seed, pairs_per_prompt), TUNED_SETTINGS["PPO"]
    return {
        "covered": problem.covered,
        "reference": problem.logp_ref.exp(),
        "DPO": problem.train_dpo(TUNED_SETTINGS["DPO"]),
        "reward model": problem.rewards,
        "PPO": problem.train_ppo(ppo_settings),
        "what PPO aims for": (problem.logp_ref + problem.rewards / ppo_settings.beta).softmax(1),
    }


def find_raised_cells(run: dict[str, Tensor], name: str) -> Tensor:
    """Return the cells in no pair to which a policy gives more probability than the reference."""
    return ~run["covered"] & (run[name] > run["reference"])


def summarize_policy(grids: list[dict[str, Tensor]], name: str) -> dict[str, Any]:
    best = [grid[name].diag().mean().item() for grid in grids]
    unseen = [grid[name][~grid["covered"]].sum().item() / SIZE for grid in grids]
    raised_counts = [find_raised_cells(grid, name).sum().item() for grid in grids]
    return {
        "chance of the best": " ".join(f"{probability:.2f}" for probability in best),
        "mean": statistics.fmean(best),
        "unseen cells raised": " ".join(map(str, raised_counts)),
        "chance of unseen cells": statistics.fmean(unseen),
    }


def plot_grids(runs: dict[int, dict[str, Tensor]], image_path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9.6, 2.1 * len(runs) + 0.8), layout="constrained")
    grid = figure.subplots(len(runs), 4, squeeze=False, sharex=True, sharey=True)
    for row, (seed, run) in zip(grid, runs.items(), strict=True):
        for axes, name in zip(row, ["reference", "DPO", "reward model", "PPO"], strict=True):
            limits: Any = {} if name == "reward model" else {"vmin": 0, "vmax": 1}
            axes.imshow(run[name], cmap="viridis" if limits else "coolwarm", **limits)
            axes.scatter(*run["covered"].nonzero().T.flip(0), s=5, color="white")
            if name in ("DPO", "PPO"):
                axes.scatter(
                    *find_raised_cells(run, name).nonzero().T.flip(0), s=90, fc="none", ec="red"
                )
            axes.set(title=name if seed == min(runs) else "")
        row[0].set(ylabel=f"seed {seed}: prompt")
    figure.supxlabel(
        "Columns: completions. Dots: cells in the pairs. Rings: other cells above the reference.\n"
        "Probabilities run from 0 (dark) to 1 (yellow), and rewards from low (blue) to high (red).",
        fontsize=10,
    )
    figure.savefig(image_path, dpi=80)


def show_theory(seeds: Sequence[int], run: ResumableRun) -> None:
    counterexample = evaluate_counterexample()
    print("Three completions, and one pair in which y1 beats y2:\n")
    reporting.print_table(counterexample)
    print("\nThe DPO loss cannot tell the last two apart. The KL term of RL rules one out.")
    print(f"\nThe synthetic 8 x 8 grid, by seed. grid.png has {PLOTTED_PAIR_COUNT} pairs each.\n")
    table = []
    for pair_count in PAIRS_PER_PROMPT:
        # A stage's name has the settings, so --resume reuses no result of other settings.
        grids = {
            seed: run.run_stage(
                f"{pair_count} pairs, seed {seed}, {TUNED_SETTINGS}",
                functools.partial(run_grid_experiment, seed, pair_count),
            )
            for seed in tqdm(seeds, f"{pair_count} pairs per prompt", leave=False)
        }
        for name in ("DPO", "PPO", "what PPO aims for"):
            row = summarize_policy(list(grids.values()), name)
            table.append({"pairs per prompt": pair_count, "": name} | row)
        if pair_count == PLOTTED_PAIR_COUNT:
            with reporting.report_plot_errors(image_path := run.directory / "grid.png"):
                plot_grids(grids, image_path)
    reporting.print_table(table)
    rows = [row | {"KL": str(row["KL"])} for row in counterexample]  # JSON has no infinity
    settings = {name: asdict(values) for name, values in TUNED_SETTINGS.items()}
    results = {"counterexample": rows, "table": table, "settings": settings}
    reporting.write_results(run.directory, results)
