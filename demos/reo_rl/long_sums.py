"""A synthetic task whose questions differ widely in the tokens that they need, and a tiny model.

A question asks for the last digit of a sum of 2 to 40 terms. A trace has one token for each partial
sum, so a question of n terms cannot be answered in fewer than n tokens:

    Sum x1=4 x2=5 x3=3? hmm hmm s1=4 s2=9 hmm s3=2 So \\boxed{2}

The pretraining traces have filler tokens, which carry no information, and occasionally an early
answer. Their partial sums are all correct, so every arithmetic error is the model's own.
"""

import itertools
import random
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from demos import tiny_model

# With all ten digits a partial sum is independent of the next, and a tiny model learns nothing.
TERM_COUNTS, DIGITS = range(2, 41), range(1, 6)
FILLER_PROBABILITY = 0.5  # of one more filler token, so there is one per term on average
EARLY_ANSWER_PROBABILITY = 0.1  # per trace
FILLER, PROBE = " hmm", " So \\boxed{"
INDICES = range(1, TERM_COUNTS[-1] + 1)
VOCABULARY = [
    tiny_model.END, "Sum", "?", PROBE, FILLER,
    *(f"{digit}}}" for digit in range(10)),
    *(f" x{index}={digit}" for index in INDICES for digit in DIGITS),
    *(f" s{index}={digit}" for index in INDICES for digit in range(10)),
]  # fmt: skip
PRETRAINING_STEPS, BATCH_SIZE = 1600, 16
ROW_COUNTS = {"validation": 1000, "test": 1000, "train": 10_000}


def sample_digits(term_count: int, split_name: str, rng: random.Random) -> list[int]:
    """A question's digits determine its split, so the splits are disjoint. Within a split it may
    repeat, since there are only 25 questions of two terms."""
    while True:
        digits = rng.choices(DIGITS, k=term_count)
        remainder = int("".join(map(str, digits))) % 7
        if {0: "test", 1: "validation"}.get(remainder, "train") == split_name:
            return digits


def format_question(digits: list[int]) -> list[str]:
    return ["Sum", *(f" x{index}={digit}" for index, digit in enumerate(digits, 1)), "?"]


def sample_trace(digits: list[int], rng: random.Random, filler_scale: float = 1) -> list[str]:
    words, total = [], 0
    for index, digit in enumerate(digits, 1):
        while rng.random() < filler_scale * FILLER_PROBABILITY:
            words.append(FILLER)
        total = (total + digit) % 10
        words.append(f" s{index}={total}")
    if rng.random() < EARLY_ANSWER_PROBABILITY:  # or the model could not be forced to answer
        words = words[: rng.randrange(len(words))]
    partial_sums = [word[-1] for word in words if word != FILLER]
    answer = partial_sums[-1] if partial_sums else rng.randrange(10)
    return [*words, PROBE, f"{answer}}}", tiny_model.END]


class FactoredEmbedding(nn.Module):
    """Parametrizes the row of a word such as " s3=2" as a row for "s=2" plus a linear function of
    sinusoids of the index 3.

    What is learned about one index then holds for all. With 600 independent rows, pretraining would
    have to learn addition and the lookup of the next term separately for each index.
    """

    def __init__(self) -> None:
        super().__init__()
        names = [re.sub(r"\d+=", "=", word) for word in VOCABULARY]
        name_indices = torch.tensor([list(dict.fromkeys(names)).index(name) for name in names])
        features = [nn.functional.one_hot(name_indices)]
        # These frequencies make the sinusoids of any two indices nearly orthogonal.
        frequencies = 2 ** torch.arange(10) * 2 * torch.pi / (len(INDICES) + 1)
        for prefix in (" x", " s"):
            indices = torch.tensor([int(w[2:-2]) if w[:2] == prefix else 0 for w in VOCABULARY])
            angles = indices[:, None] * frequencies  # (words, frequencies)
            sinusoids = torch.cat([angles.sin(), angles.cos()], 1) / len(frequencies) ** 0.5
            features.append(sinusoids * (indices[:, None] > 0))
        self.features = torch.cat(features, 1)  # (words, features)

    def forward(self, weight: Tensor) -> Tensor:
        """`weight` is (words, hidden size). Only one row for each feature is used."""
        return self.features @ weight[: self.features.shape[1]]


def pretrain_model(step_count: int, iterate: tiny_model.Iterate) -> Any:
    rng = random.Random(0)

    def sample_batch(progress: float) -> list[tuple[list[str], list[str]]]:
        # A curriculum: short questions without filler come first. One term count in a batch
        # keeps the padding small.
        term_count = rng.choice(TERM_COUNTS[: 3 + int(len(TERM_COUNTS) * (2.5 * progress) ** 2)])
        filler_scale = min(1, max(0, 5 * progress - 1))
        batch = [sample_digits(term_count, "train", rng) for _ in range(BATCH_SIZE)]
        return [(format_question(d), sample_trace(d, rng, filler_scale)) for d in batch]

    model = tiny_model.build_model(VOCABULARY, hidden_size=64, intermediate_size=128)
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    for layer in layers:
        parametrize.register_parametrization(layer, "weight", FactoredEmbedding())
    tiny_model.pretrain_model(model, VOCABULARY, sample_batch, step_count, rng, iterate, lr=4e-3)
    for layer in layers:
        parametrize.remove_parametrizations(layer, "weight")
    return model


def make_rows(split_name: str) -> list[dict[str, Any]]:
    """The term counts cycle, so that the first rows of a split cover them evenly."""
    rng = random.Random(split_name)
    term_counts = itertools.islice(itertools.cycle(TERM_COUNTS), ROW_COUNTS[split_name])
    questions = [sample_digits(term_count, split_name, rng) for term_count in term_counts]
    return [{"prompt": "".join(format_question(d)), "answer": sum(d) % 10} for d in questions]


def write_files(
    directory: Path,
    step_count: int = PRETRAINING_STEPS,
    iterate: tiny_model.Iterate = lambda items, _: items,
) -> None:
    """Write each split's rows, and a model that is pretrained for `step_count` steps."""
    splits = {split_name: make_rows(split_name) for split_name in ROW_COUNTS}
    tiny_model.save_task(directory, pretrain_model(step_count, iterate), VOCABULARY, splits)
