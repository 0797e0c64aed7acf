"""The strategy game's commands, and the scripted commanders that test a policy."""

import itertools
from collections.abc import Callable

import numpy as np

from demos.red import rts
from demos.red.rts import ATTACK, BUILD, MINE, PEASANT, RETREAT, SCOUT, TRAIN, WAIT, Games, Ints
from demos.red.synonyms import Phrases

Wordings = dict[int, list[str]]  # for each order

ORDERED_UNIT_COUNT = 5  # the paper's order
WAVE_SIZE = 8  # units at home when the commander orders an attack

# An order is an action's index. A wording is any of its verbs followed by any of its nouns.
TRAIN_VERBS = [
    "train",
    "make",
    "build",
    "create",
    "get more",
    "we need",
    "now produce",
    "keep making",
]
BUILD_VERBS = [
    "build a",
    "make a",
    "construct a",
    "we need a",
    "put up a",
    "create one",
    "now get a",
]
PLURALS = ["spearmen", "swordmen", "cavalry units", "archers", "dragons", "catapults"]
ENEMY_NOUNS = ["the enemy", "their base", "them"]
PHRASES: Phrases = {
    MINE: (
        ["mine", "gather", "go collect", "keep mining", "have peasants mine"],
        ["ore", "gold", "resources"],
    ),
    SCOUT: (["scout", "go find", "look for", "send a peasant to see"], ENEMY_NOUNS),
    ATTACK: (["attack", "go destroy", "send the army at", "now kill"], ENEMY_NOUNS),
    RETREAT: (
        ["retreat", "fall back", "bring the army", "defend at"],
        ["home", "to our base", "our hall"],
    ),
    PEASANT: (TRAIN_VERBS, ["peasant", "peasants", "workers"]),
    **{
        TRAIN + i: (TRAIN_VERBS, [unit, PLURALS[i], f"some {PLURALS[i]}"])
        for i, unit in enumerate(rts.UNITS)
    },
    **{
        BUILD + i: (BUILD_VERBS, [name, f"new {name}", f"{name} first"])
        for i, name in enumerate(rts.BUILDINGS)
    },
}


def list_wordings(phrases: Phrases) -> Wordings:
    return {
        order: [" ".join(pair) for pair in itertools.product(*lists)]
        for order, lists in phrases.items()
    }


# Every fifth wording is held out of the demonstrations, and is also tested with an unknown word.
DEMONSTRATED_WORDINGS = {
    order: [text for i, text in enumerate(texts) if i % 5 != 2]
    for order, texts in list_wordings(PHRASES).items()
}
HELD_OUT_WORDINGS = {
    order: [form.format(text) for text in texts[2::5] for form in ("{}", "please {}", "{} asap")]
    for order, texts in list_wordings(PHRASES).items()
}


def sample_commands(
    orders: Ints, random: np.random.Generator, wordings: Wordings = DEMONSTRATED_WORDINGS
) -> np.ndarray:
    """Return a wording for each order. WAIT is the empty command."""
    texts = np.full(orders.shape, "", dtype=object)
    for order in set(np.unique(orders).tolist()) - {WAIT}:
        texts[orders == order] = random.choice(wordings[order], (orders == order).sum())
    return texts


def make_commander(
    games: Games,
    select_unit: Callable[[Ints], Ints],
    wordings: Wordings = DEMONSTRATED_WORDINGS,
    stops_early: bool = False,
) -> Callable[[], list[str]]:
    """Return a commander that orders mining, peasants, a building, `select_unit(enemy)` and attacks
    until the game ends. With `stops_early`, as in the paper, it gives the empty command after
    ORDERED_UNIT_COUNT units. An order keeps one wording for a game, so it gets no second chance."""
    all_orders = np.tile(np.arange(len(rts.ACTIONS)), (games.N, 1))
    texts = sample_commands(all_orders, games.random, wordings)

    def get_commands() -> list[str]:
        unit = select_unit(games.enemy)
        order = games.plan_order(0, unit, rts.MAX_PEASANTS, WAVE_SIZE)
        if stops_early:
            order[games.trained[games.rows, 0, unit] >= ORDERED_UNIT_COUNT] = WAIT
        return texts[games.rows, order].tolist()

    return get_commands
