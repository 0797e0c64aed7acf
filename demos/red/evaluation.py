"""A policy's win rates under each commander, its obedience, and its validation NLL."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import red
from demos.red import commanders, rts
from demos.red.commanders import DEMONSTRATED_WORDINGS, HELD_OUT_WORDINGS, Wordings
from demos.red.demonstrations import Demonstrations

OBEDIENCE_STEPS = 40  # a script needs 24 for five dragons, the slowest order
SelectUnit = Callable[[rts.Ints], rts.Ints]  # from the enemy's kind of unit to the one ordered


def cycle_units(enemy: rts.Ints) -> rts.Ints:
    """Order every unit against every enemy."""
    return np.arange(len(enemy)) // 6 % 6


@dataclass(frozen=True)
class Evaluator:
    """Scores are percentages, except NLLs. `make_games` returns the same games at every call."""

    make_games: Callable[[], Any]
    spell: Callable[[list[str]], Tensor]
    demonstrations: Demonstrations
    validation: red.Steps

    def measure_wins(
        self, player: red.Player, commander: red.Commander = red.give_no_command
    ) -> float:
        return 100 * red.play(player, self.make_games(), commander).won.double().mean().item()

    def measure_scripted_wins(
        self, player: red.Player, select_unit: SelectUnit, **settings: Any
    ) -> float:
        """`settings` are those of `commanders.make_commander`."""
        games = self.make_games()
        get_commands = commanders.make_commander(games, select_unit, **settings)
        won = red.play(player, games, lambda _: self.spell(get_commands())).won
        return 100 * won.double().mean().item()

    def measure_obedience(
        self,
        player: red.Player,
        select_unit: SelectUnit,
        wordings: Wordings = DEMONSTRATED_WORDINGS,
    ) -> np.ndarray:
        """For each game, 100 if all the ordered units were trained in time, and otherwise 0."""
        games = self.make_games()
        games.max_steps = OBEDIENCE_STEPS
        get_commands = commanders.make_commander(games, select_unit, wordings)

        def give_commands(_: Tensor) -> Tensor:
            games.hall[:] = rts.HALL_HEALTH  # or a defeat would count as disobedience
            return self.spell(get_commands())

        red.play(player, games, give_commands)
        unit_counts = games.trained[games.rows, 0, select_unit(games.enemy)]
        return 100.0 * (unit_counts >= commanders.ORDERED_UNIT_COUNT)

    def measure_single_orders(self, player: red.Player, wordings: Wordings) -> float:
        """How often the ordered action is the likeliest one, in the validation states that allow
        it. Every order has the same weight, and so has each of its wordings."""
        accuracies = []
        for order, texts in wordings.items():
            if steps := self.validation[self.validation.allowed[:, order]][:200]:
                actions = [
                    player(steps.observations, steps.allowed, words.expand(len(steps), -1)).argmax(
                        1
                    )
                    for words in self.spell(texts)
                ]
                accuracies.append((torch.cat(actions) == order).double().mean().item())
        return 100 * float(np.mean(accuracies))

    def score_builtin_game(self, player: red.Player, synonyms: Wordings) -> dict[str, Any]:
        best, worst, measure_wins = (
            rts.COUNTER.take,
            rts.LOSING_UNIT.take,
            self.measure_scripted_wins,
        )
        obedience = self.measure_obedience(player, cycle_units)
        ordered = cycle_units(np.arange(len(obedience)))
        return {
            "oracle": measure_wins(player, best),
            "oracle, new wordings": measure_wins(player, best, wordings=HELD_OUT_WORDINGS),
            "adversarial": measure_wins(player, worst),
            "oracle, then silent": measure_wins(player, best, stops_early=True),
            "adversarial, then silent": measure_wins(player, worst, stops_early=True),
            **{f"obeys {rts.UNITS[i]}": obedience[ordered == i].mean() for i in np.unique(ordered)},
            "obeys bad orders": self.measure_obedience(player, worst).mean(),
            "obeys new wordings": self.measure_obedience(
                player, cycle_units, HELD_OUT_WORDINGS
            ).mean(),
            "obeys synonyms": self.measure_obedience(player, cycle_units, synonyms).mean(),
            "obeys one order": self.measure_single_orders(player, DEMONSTRATED_WORDINGS),
            "obeys one order in synonyms": self.measure_single_orders(player, synonyms),
        }

    @torch.no_grad()
    def compute_scores(self, player: red.Player, synonyms: Wordings) -> dict[str, float]:
        command_counts = Counter(self.demonstrations.commands[: self.demonstrations.train_count])
        frequent = self.spell([text for text, _ in command_counts.most_common(500)])

        def give_random_commands(observations: Tensor) -> Tensor:
            return frequent[torch.randint(len(frequent), (len(observations),))]

        scores: dict[str, Any] = {
            "no command": self.measure_wins(player),
            "random": self.measure_wins(player, give_random_commands),
        }
        if isinstance(self.make_games(), rts.Games):
            scores |= self.score_builtin_game(player, synonyms)
        # Independent games share states, such as the opening, so the NLL of new games includes rows
        # that equal a training row. The second NLL shows what a copied game would hide.
        losses = -red.compute_log_likelihood(player, self.validation)
        scores["validation NLL"] = losses.mean()
        is_repeated = self.demonstrations.find_repeated_rows()
        if not is_repeated.all():
            scores["validation NLL, unseen rows"] = losses[~is_repeated].mean()
        return {name: float(value) for name, value in scores.items()}
