"""Measure, on the validation seed, what limits an obedient policy in RED's game.

python -m benchmarks.red_conditions
python -m benchmarks.red_conditions --encoder sentence-transformers/all-mpnet-base-v2
"""

import torch
import tyro
from torch import Tensor

import red
from benchmarks.red_tuning import prepare_validation
from demos import sentence_encoder
from demos.red import commanders, rts, synonyms
from demos.red.evaluation import cycle_units
from runtime import reporting


def print_conditions(encoder: str = sentence_encoder.MODEL_NAME) -> None:
    """Score the clone with sampled actions, and with its likeliest action."""
    torch.set_num_threads(1)
    cloned, train, evaluator = prepare_validation(encoder)
    red.behaviour_cloning(cloned, train, red.Settings())
    wordings = commanders.list_wordings(synonyms.VALIDATION_SYNONYMS)

    def act_greedily(*inputs: Tensor) -> Tensor:
        return torch.eye(len(rts.ACTIONS))[cloned(*inputs).argmax(1)].log()

    players: dict[str, red.Player] = {"sampled": cloned, "greedy": act_greedily}
    rows = [
        {
            "BC's actions": name,
            "oracle": evaluator.measure_scripted_wins(player, rts.COUNTER.take),
            "adversarial": evaluator.measure_scripted_wins(player, rts.LOSING_UNIT.take),
            "obeys synonyms": evaluator.measure_obedience(player, cycle_units, wordings).mean(),
            "obeys one order in synonyms": evaluator.measure_single_orders(player, wordings),
        }
        for name, player in players.items()
    ]
    reporting.print_table(rows)
    is_repeated = evaluator.demonstrations.find_repeated_rows()
    print(f"{is_repeated.double().mean():.0%} of the validation rows equal a training row")


if __name__ == "__main__":
    with reporting.exit_on_input_error():
        tyro.cli(print_conditions)
