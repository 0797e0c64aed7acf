"""Two synthetic tasks, both linear equations modulo 11, and the tiny model that solves them.

Each line applies one operation to both sides. The constants are moved to the right first. The
solver knows no inverses, so it then multiplies by guesses until the coefficient is 1:

    Solve 3x +2 -3 =0 mod 11
     -2 =9
     +3 =1
     *2 6x =2
     *2 1x =4 \\boxed{4}

The model imitates traces with two kinds of error, and no token marks either: a constant is moved
with the wrong sign, or a right-hand side is miscalculated.
"""

import itertools
import random
from dataclasses import dataclass
from pathlib import Path

from demos import tiny_model
from demos.tiny_model import END, Iterate

MODULUS, MAGNITUDES, MULTIPLIERS = 11, range(1, 9), range(2, 7)
SIGN_ERROR_RATE, ARITHMETIC_ERROR_RATE = 0.1, 0.06  # per line
MAX_NEW_TOKENS = 80
VOCABULARY = [
    END, "Solve", " mod 11", "\n",
    *(f" {sign}{magnitude}" for sign in "+-" for magnitude in MAGNITUDES),
    *(f" *{multiplier}" for multiplier in MULTIPLIERS),
    *(word for n in range(MODULUS) for word in (f" {n}x", f" ={n}", f" \\boxed{{{n}}}")),
]  # fmt: skip
# Each task's coefficients, and magnitudes of its constants. A coefficient of 1 needs no guesses.
TASKS: dict[str, tuple[range, list[tuple[int, ...]]]] = {
    "guessing": (range(2, MODULUS), list(itertools.permutations(MAGNITUDES[:3], 2))),
    "fixed-length": (range(1, 2), list(itertools.combinations(MAGNITUDES, 6))),
}


@dataclass(frozen=True)
class Equation:
    coefficient: int
    constants: tuple[int, ...]
    right_side: int

    def format_prompt(self) -> list[str]:
        terms = [f" {self.coefficient}x", *(f" {constant:+}" for constant in self.constants)]
        return ["Solve", *terms, f" ={self.right_side}", " mod 11", "\n"]

    def compute_solution(self) -> int:
        inverse = pow(self.coefficient, -1, MODULUS)
        return (self.right_side - sum(self.constants)) * inverse % MODULUS


def sample_equation(task: str, rng: random.Random) -> Equation:
    coefficients, magnitude_choices = TASKS[task]
    magnitudes = rng.choice(magnitude_choices)
    constants = tuple(rng.choice([-1, 1]) * magnitude for magnitude in magnitudes)
    return Equation(rng.choice(coefficients), constants, rng.randrange(MODULUS))


def sample_completion(equation: Equation, rng: random.Random) -> list[str]:
    def reduce_with_error(value: int) -> int:
        error = rng.randrange(1, MODULUS) if rng.random() < ARITHMETIC_ERROR_RATE else 0
        return (value + error) % MODULUS

    words, coefficient, right_side = [], equation.coefficient, equation.right_side
    for constant in equation.constants:
        addend = constant if rng.random() < SIGN_ERROR_RATE else -constant
        right_side = reduce_with_error(right_side + addend)
        words += [f" {addend:+}", f" ={right_side}", "\n"]
    while coefficient != 1:
        multiplier = rng.choice(MULTIPLIERS)
        coefficient = coefficient * multiplier % MODULUS
        right_side = reduce_with_error(right_side * multiplier)
        words += [f" *{multiplier}", f" {coefficient}x", f" ={right_side}", "\n"]
    return [*words[:-1], f" \\boxed{{{right_side}}}", END]


def write_files(task: str, directory: Path, iterate: Iterate) -> None:
    """Write disjoint test, validation and training rows, and a model pretrained on the last."""
    rng = random.Random(0)
    equations = list(dict.fromkeys(sample_equation(task, rng) for _ in range(20_000)))
    splits = {"test": equations[:500], "validation": equations[500:1000], "train": equations[1000:]}

    def sample_batch(progress: float) -> list[tuple[list[str], list[str]]]:
        # Late lines are like early ones, so most batches are truncated, which halves the cost.
        max_length = 22 if progress < 0.85 else MAX_NEW_TOKENS
        batch = rng.sample(splits["train"], 32)
        return [(e.format_prompt(), sample_completion(e, rng)[:max_length]) for e in batch]

    model = tiny_model.build_model(VOCABULARY, hidden_size=64, intermediate_size=128)
    tiny_model.pretrain_model(model, VOCABULARY, sample_batch, 1400, rng, iterate, lr=5e-3)
    rows = {
        name: [{"prompt": "".join(e.format_prompt()), "answer": e.compute_solution()} for e in part]
        for name, part in splits.items()
    }
    tiny_model.save_task(directory, model, VOCABULARY, rows)
