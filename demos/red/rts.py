"""A compact real-time strategy game, played in batches against a script.

It keeps what RED depends on from MiniRTS: an economy, buildings, units that counter each other, and
an enemy whose army is hidden until it is scouted or met. It drops the map. An army is in one of
three zones (home, the middle, the enemy's hall), and units of one kind in a zone pool their health.

Arrays are (N games, 2 sides, ...), and side 0 is the player's.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.integer]
Floats = NDArray[np.floating]

UNITS = ["spearman", "swordman", "cavalry", "archer", "dragon", "catapult"]
BUILDINGS = ["barrack", "blacksmith", "stable", "workshop"]
ACTIONS = ["wait", "mine", "scout", "attack", "retreat", "train peasant"]
ACTIONS += [f"train {unit}" for unit in UNITS] + [f"build {building}" for building in BUILDINGS]
WAIT, MINE, SCOUT, ATTACK, RETREAT, PEASANT, TRAIN = range(7)
BUILD = TRAIN + len(UNITS)
COST = np.array([0, 0, 0, 0, 0, 50, 100, 100, 100, 100, 200, 100, 150, 150, 150, 200])

BUILDING_BY_UNIT = np.array([0, 1, 2, 3, 3, 3])
HEALTH = np.array([100, 100, 100, 75, 100, 75], dtype=np.float32)
DAMAGE = np.array([  # in one step, by one unit of the row's kind to the column's
    [20, 10, 30, 20, 0, 20],
    [30, 20, 10, 20, 0, 20],
    [10, 30, 20, 20, 0, 20],
    [10, 10, 10, 10, 40, 20],
    [30, 30, 30, 15, 30, 30],
    [0, 0, 0, 0, 0, 0],
], dtype=np.float32)  # fmt: skip
SIEGE_DAMAGE = np.array([20, 20, 20, 15, 30, 30], dtype=np.float32)  # to a hall
COUNTER = np.array([1, 2, 0, 0, 3, 0])  # a unit that beats each kind, at equal cost
LOSING_UNIT = np.array([2, 0, 1, 4, 0, 5])  # and one that does not

HALL_HEALTH, HALL_DAMAGE, INITIAL_MONEY, INCOME_PER_MINER, MAX_PEASANTS = 500, 25, 200, 10, 6
BUILD_STEPS, TRAIN_STEPS, SCOUT_STEPS, MAX_STEPS = 4, 2, 7, 60


@dataclass(frozen=True)
class Opponent:
    damage_multipliers: tuple[float, ...]  # for each kind of unit, to units and halls
    wave_sizes: range
    defends_first: bool  # it does not attack while the player has a unit at its hall


OPPONENTS = {
    "easy": Opponent((1,) * 6, range(4, 7), defends_first=True),
    # Catapults ignore defenders, so no order could stop stronger ones.
    "hard": Opponent((3.25,) * 5 + (1,), range(2, 5), defends_first=False),
}


def count_units(health: Floats) -> Floats:
    return np.ceil(health / HEALTH - 1e-4)


def resolve_combat(health: Floats, multipliers: Floats | float = 1) -> tuple[Floats, Floats]:
    """One step of combat. Returns the new health, and each side's damage to the other's hall.

    `health` is (N, 2, 3 zones, 6 kinds), with each side's zones from its own home outwards.
    `multipliers`, (2, 1, 6), scales the attackers' damage. Units split their damage over the units
    that they can hurt, and attack the hall if there are none. A hall damages its attackers.
    """
    counts = count_units(health)
    attackers, defenders = (
        (counts * multipliers).reshape(-1, 6),
        counts[:, ::-1, ::-1].reshape(-1, 6),
    )
    target_counts = defenders @ (DAMAGE > 0).T
    damage = (attackers / np.maximum(target_counts, 1)) @ DAMAGE * defenders
    siege_damage = (attackers * (target_counts == 0)).reshape(health.shape)[:, :, 2] @ SIEGE_DAMAGE
    health, raiders = health - damage.reshape(health.shape)[:, ::-1, ::-1], counts[:, :, 2]
    health[:, :, 2] -= HALL_DAMAGE * raiders / raiders.sum(-1, keepdims=True).clip(1)
    return np.maximum(health, 0), siege_damage


class Games:
    """The `Game` that red.py trains on. The opponent's kind of unit cycles through the six."""

    def __init__(self, game_count: int, seed: int = 0, opponent: str = "hard") -> None:
        self.N, self.random = game_count, np.random.default_rng(seed)
        self.rows, self.opponent = np.arange(game_count), OPPONENTS[opponent]
        self.max_steps = MAX_STEPS
        self.multipliers = np.ones((2, 1, 6), dtype=np.float32)
        self.multipliers[1] = self.opponent.damage_multipliers

    def reset(self) -> tuple[Tensor, Tensor]:
        N, wave_sizes = self.N, self.opponent.wave_sizes
        self.time, self.done = 0, np.zeros(N, dtype=bool)
        self.money, self.hall = np.full((N, 2), INITIAL_MONEY), np.full((N, 2), float(HALL_HEALTH))
        self.miners, self.idle = np.zeros((N, 2), dtype=int), np.full((N, 2), 3)
        self.built, self.busy = np.zeros((N, 2, 4), dtype=bool), np.zeros((N, 2, 4), dtype=int)
        self.health = np.zeros((N, 2, 3, 6), dtype=np.float32)
        self.retreating, self.scouting = np.zeros((N, 2), dtype=bool), np.zeros((N, 2), dtype=int)
        self.trained = np.zeros((N, 2, 6), dtype=int)
        self.seen = np.zeros((N, 10), dtype=bool)  # the enemy's kinds of unit, and its buildings
        self.visible = np.zeros((N, 3, 6), dtype=np.float32)  # its army, by the player's zones
        self.enemy = (self.rows + self.random.integers(6)) % 6
        self.enemy_peasant_count = self.random.integers(5, 7, N)
        self.enemy_wave_size = self.random.integers(wave_sizes.start, wave_sizes.stop, N)
        return self.get_observation()

    def compute_allowed_actions(self) -> NDArray[np.bool_]:
        """(N, 2, actions)"""
        allowed, occupied = self.money[..., None] >= COST, self.health @ np.ones(6, np.float32) > 0
        allowed[..., MINE] = self.idle > 0
        allowed[..., SCOUT] = (self.miners > 1) & (self.scouting == 0)
        allowed[..., ATTACK] = occupied[..., 0] | self.retreating & occupied[..., 1]
        allowed[..., RETREAT] = (occupied[..., 1] | occupied[..., 2]) & ~self.retreating
        allowed[..., PEASANT] &= self.miners + self.idle < MAX_PEASANTS
        allowed[..., TRAIN:BUILD] &= (self.built & (self.busy == 0))[..., BUILDING_BY_UNIT]
        allowed[..., BUILD:] &= ~self.built
        return allowed

    def plan_order(
        self, side: int, unit: Ints, peasant_count: Ints | int, wave_size: Ints | int
    ) -> Ints:
        """A script's next order: mine, hire, build, train `wave_size` of `unit`, and attack."""
        attacks, building = (
            count_units(self.health[:, side, 0]).sum(1) >= wave_size,
            BUILDING_BY_UNIT[unit],
        )
        if side == 0 or self.opponent.defends_first:
            attacks &= ~self.health[:, 1 - side, 2].any(1)
        order = np.where(attacks, ATTACK, TRAIN + unit)
        order = np.where(self.built[self.rows, side, building], order, BUILD + building)
        order = np.where(self.miners[:, side] + self.idle[:, side] < peasant_count, PEASANT, order)
        return np.where(self.idle[:, side] > 0, MINE, order)

    def select_action(self, side: int, order: Ints) -> Ints:
        """The action that executes `order`: the building that it needs, itself, or WAIT."""
        building = BUILDING_BY_UNIT[(order - TRAIN) % 6]
        is_missing = (order >= TRAIN) & (order < BUILD) & ~self.built[self.rows, side, building]
        action = np.where(is_missing, BUILD + building, order)
        return np.where(self.allowed[self.rows, side, action], action, WAIT)

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        order = self.plan_order(1, self.enemy, self.enemy_peasant_count, self.enemy_wave_size)
        action_pairs = np.stack([actions.numpy(), self.select_action(1, order)], 1)
        self.apply_actions((action_pairs[..., None] == np.arange(len(ACTIONS))) & self.allowed)
        self.health, siege_damage = resolve_combat(self.health, self.multipliers)
        self.hall -= siege_damage[:, ::-1]
        self.time += 1

        # The player sees the enemy at home, wherever its army is, and where a scout arrives.
        present = self.health[:, 0].sum(2) > 0
        present[:, 0] = True
        present[:, 2] |= self.scouting[:, 0] == 1
        self.visible = self.health[:, 1, ::-1] * present[..., None]
        self.seen[:, :6] |= self.visible.any(1)
        self.seen[:, 6:] |= self.built[:, 1] & present[:, 2:]

        destroyed = self.hall <= 0
        reward = (destroyed[:, 1].astype(np.float32) - destroyed[:, 0]) * ~self.done
        self.done = self.done | destroyed.any(1) | (self.time >= self.max_steps)
        return *self.get_observation(), torch.from_numpy(reward), torch.from_numpy(self.done)

    def apply_actions(self, one_hot: NDArray[np.bool_]) -> None:
        """`one_hot` is (N, 2, actions), and all False for a side whose action is not allowed."""
        self.money += INCOME_PER_MINER * self.miners - one_hot @ COST
        new_miners = self.idle * one_hot[..., MINE]
        self.miners += new_miners - one_hot[..., SCOUT]  # a scout does not return
        self.idle += one_hot[..., PEASANT] - new_miners
        self.scouting = np.maximum(self.scouting - 1, SCOUT_STEPS * one_hot[..., SCOUT])

        trains, builds = one_hot[..., TRAIN:BUILD], one_hot[..., BUILD:]
        produces = trains @ (BUILDING_BY_UNIT[:, None] == np.arange(4))
        self.busy = np.maximum(
            self.busy - 1, (BUILD_STEPS - 1) * builds + (TRAIN_STEPS - 1) * produces
        )
        self.built |= builds
        self.trained += trains

        # An army in the middle advances once it has no target there.
        self.retreating = (self.retreating | one_hot[..., RETREAT]) & ~one_hot[..., ATTACK]
        home, middle, away = np.moveaxis(self.health, 2, 0)
        engaged = ((middle @ DAMAGE) * middle[:, ::-1]).any(-1, keepdims=True)
        retreating, sent = self.retreating[..., None], home * one_hot[..., ATTACK, None]
        advancing = middle * (~retreating & ~engaged)
        self.health = np.stack([
            home - sent + middle * retreating + trains * HEALTH,
            sent + (middle - advancing) * ~retreating + away * retreating,
            away * ~retreating + advancing,
        ], 2)  # fmt: skip

    def get_observation(self) -> tuple[Tensor, Tensor]:
        self.allowed: NDArray[np.bool_] = self.compute_allowed_actions()
        scalars = [self.money / 300, self.miners / 3, self.idle, self.hall / HALL_HEALTH]
        scalars += [self.scouting / SCOUT_STEPS, self.retreating]
        army, enemy_army = self.health[:, 0] / (3 * HEALTH), self.visible / (3 * HEALTH)
        parts = [column[:, :1] for column in scalars] + [np.full((self.N, 1), self.time / 20)]
        parts += [self.built[:, 0], self.busy[:, 0] / 2, self.seen]
        parts += [army[:, 0], army[:, 1] + army[:, 2], army.sum(2), enemy_army.sum(2)]
        observation = np.concatenate(parts, 1, dtype=np.float32)
        return torch.from_numpy(observation), torch.from_numpy(self.allowed[:, 0].copy())
