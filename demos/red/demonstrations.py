"""The demonstrations: synthetic ones, a user's file, and the validation split."""

import re
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import red
from demos.red import rts
from demos.red.commanders import sample_commands
from demos.red.rts import BUILD, RETREAT, SCOUT, WAIT
from runtime import data_loading, processes, reporting


@dataclass(frozen=True)
class Demonstrations:
    columns: list[Tensor]  # observations, allowed actions and actions, in the order played
    commands: list[str]

    @property
    def train_count(self) -> int:
        """The validation rows are the last tenth, so at most one game is in both splits."""
        return len(self.commands) * 9 // 10

    def find_repeated_rows(self) -> Tensor:
        """For each validation row, whether it equals a training row."""
        observations, _, actions = self.columns
        keys = list(
            zip(map(bytes, observations.numpy()), actions.tolist(), self.commands, strict=True)
        )
        train_keys = set(keys[: self.train_count])
        return torch.tensor([key in train_keys for key in keys[self.train_count :]])


def generate_demonstrations(game_count: int, seed: int) -> tuple[Demonstrations, float]:
    """Return the games of a mediocre commander and executor, and their win rate. Like the paper's
    people, they play a weaker opponent than the one that RL trains against.

    The commander picks a random unit, may scout, may then switch to the counter, is slow to change
    its order, and gives some random orders. The executor mostly obeys, and otherwise takes a
    script's action or a random one.
    """
    games, random = rts.Games(game_count, seed, "easy"), np.random.default_rng([seed, 1])
    observation, allowed = games.reset()

    def sample_mask(probability: float) -> np.ndarray:
        return random.random(game_count) < probability

    unit, wave_size = random.integers(6, size=game_count), random.integers(3, 9, game_count)
    peasant_count, scout_time = (
        random.integers(5, 7, game_count),
        random.integers(1, 12, game_count),
    )
    will_scout, will_adapt = sample_mask(0.6), sample_mask(0.8)
    order, text = np.full(game_count, WAIT), np.full(game_count, "", dtype=object)
    is_executed, records, win_count = np.ones(game_count, dtype=bool), [], 0.0
    while not games.done.all():
        seen = games.seen
        enemy = np.where(seen[:, :6].any(1), seen[:, :6].argmax(1), seen[:, 6:].argmax(1))
        unit = np.where(seen.any(1) & will_adapt, rts.COUNTER[enemy], unit)
        plan = games.plan_order(0, unit, peasant_count, wave_size)
        scouts = will_scout & (games.time >= scout_time) & (games.miners[:, 0] > 1)
        plan = np.where(scouts, SCOUT, plan)
        plan = np.where(games.visible[:, 0].any(1) & games.allowed[:, 0, RETREAT], RETREAT, plan)
        plan = np.where(sample_mask(0.08), random.integers(1, len(rts.ACTIONS), game_count), plan)
        changes = (plan != order) & (sample_mask(0.4) | is_executed)
        order = np.where(changes, plan, order)
        text = np.where(changes, sample_commands(plan, random), text)

        action = games.select_action(0, order)
        own_plan = games.plan_order(0, games.trained[:, 0].argmax(1), 0, wave_size)
        own_action = games.select_action(0, own_plan)
        own_action = np.where(own_action < BUILD, own_action, WAIT)
        ignores_order = sample_mask(0.1) | (action == WAIT) & sample_mask(0.3)
        action = np.where(ignores_order, own_action, action)
        random_action = (random.random(allowed.shape) * allowed.numpy()).argmax(1)
        action = np.where(sample_mask(0.04), random_action, action)

        is_executed, will_scout = action == order, will_scout & (action != SCOUT)
        records.append((observation.numpy(), allowed.numpy(), action, text, ~games.done))
        observation, allowed, reward, _ = games.step(torch.from_numpy(action))
        win_count += (reward > 0).sum().item()
    *arrays, texts, live = (np.stack(column, 1) for column in zip(*records, strict=True))
    columns = [torch.from_numpy(array[live]) for array in arrays]
    return Demonstrations(columns, texts[live].tolist()), win_count / game_count


def parse_row(
    row: object, observation_size: int, action_count: int
) -> tuple[np.ndarray, np.ndarray, int, str]:
    if not isinstance(row, dict) or {"observation", "command", "action"} - row.keys():
        raise ValueError("expected an observation, a command and an action")
    observation, action = np.asarray(row["observation"]), row["action"]
    if isinstance(action, float) and action.is_integer():  # as pandas may write it
        action = int(action)
    allowed = np.asarray(row.get("allowed", [True] * action_count))
    is_finite = observation.dtype.kind in "biuf" and np.isfinite(observation).all()
    if observation.shape != (observation_size,) or not is_finite:
        raise ValueError(f"the observation must be a list of {observation_size} finite numbers")
    if allowed.shape != (action_count,) or allowed.dtype.kind not in "bi":
        raise ValueError(f"allowed must be a list of {action_count} booleans")
    if type(action) is not int or not 0 <= action < action_count or not allowed[action]:
        raise ValueError(
            f"the action must be an allowed one from 0 to {action_count - 1}, not {action!r}"
        )
    if not isinstance(row["command"], str) or not red.split_words(row["command"]):
        raise ValueError("the command must have words; the empty one is reserved for RL")
    return observation.astype(np.float32), allowed.astype(bool), action, row["command"]


def read_demonstrations(
    file: str, observation_size: int, action_count: int, uses_lstm: bool
) -> Demonstrations:
    steps = []
    with processes.disable_gc():
        for row_number, row in enumerate(data_loading.read_rows(file, "train"), 1):
            with reporting.prefix_errors(f"row {row_number}"):
                steps.append(parse_row(row, observation_size, action_count))
    if len(steps) < 10:
        raise ValueError(f"it has {len(steps)} rows, and at least 10 are needed")
    *columns, commands = zip(*steps, strict=True)
    long_count = sum(len(re.findall(r"\w+", text)) > red.MAX_COMMAND_WORDS for text in commands)
    if uses_lstm and long_count:
        print(f"{long_count:,} commands are truncated to {red.MAX_COMMAND_WORDS} words")
    demonstrations = Demonstrations(
        [torch.from_numpy(np.array(c)) for c in columns], list(commands)
    )
    if (is_repeated := demonstrations.find_repeated_rows()).any():
        print(f"{is_repeated.sum():,} of {len(is_repeated):,} validation rows equal a training row")
    return demonstrations
