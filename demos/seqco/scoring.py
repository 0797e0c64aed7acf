"""ROUGE for text in any script, and the table that compares the methods by it."""

import functools
import statistics
import unicodedata
from typing import Any

import numpy as np
import regex

from demos.seqco.dataset import Example, split_sentences

ROUGE = {"ROUGE-1": "rouge1", "ROUGE-2": "rouge2", "ROUGE-L": "rougeLsum"}

# These scripts put no spaces between words, so each of their characters is a token.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
TOKEN_PATTERN = regex.compile(
    rf"(?V1)[{UNSPACED}&&[\p{{L}}\p{{N}}]]\p{{M}}*"
    rf"|[[\p{{L}}\p{{N}}]--{UNSPACED}][[\p{{L}}\p{{N}}\p{{M}}]--{UNSPACED}]*"
)


class UnicodeTokenizer:
    """rouge-score's tokenizer deletes all but a-z and 0-9. On ASCII text this one equals it."""

    def __init__(self) -> None:
        from rouge_score.tokenizers import DefaultTokenizer

        self.tokenize_ascii = functools.cache(DefaultTokenizer(use_stemmer=True).tokenize)

    def tokenize(self, text: str) -> list[str]:
        words = TOKEN_PATTERN.findall(unicodedata.normalize("NFKC", text).casefold())
        return [self.tokenize_ascii(word)[0] if word.isascii() else word for word in words]


def compute_rouge(texts: list[str], examples: list[Example]) -> np.ndarray:
    """(documents, 3): F1 in percent, with stemming, against the best reference for each measure."""
    from rouge_score.rouge_scorer import RougeScorer

    def split_lines(text: str) -> str:  # ROUGE-L is computed by sentence, as for CNN/DailyMail
        return "\n".join(split_sentences(text))

    scorer = RougeScorer(list(ROUGE.values()), tokenizer=UnicodeTokenizer())
    scores = (
        scorer.score_multi([*map(split_lines, example.summaries)], split_lines(text))
        for text, example in zip(texts, examples, strict=True)
    )
    return 100 * np.array([[score[name].fmeasure for name in ROUGE.values()] for score in scores])


def compute_bootstrap_interval(
    differences: np.ndarray, seed_means: np.ndarray | None = None
) -> np.ndarray:
    """(documents, measures) -> (2, measures): a 95% interval for the mean, over documents.

    `seed_means` (seeds, measures) adds the error between seeds. It is drawn from Student's t, since
    resampling a few seeds underestimates it. Noise that is specific to both a seed and a document
    counts twice, so that interval is conservative.
    """
    rng, count = np.random.default_rng(0), len(differences)
    means = np.array([differences[rng.integers(count, size=count)].mean(0) for _ in range(5000)])
    if seed_means is not None:
        standard_error = seed_means.std(0, ddof=1) / np.sqrt(len(seed_means))
        means = means + standard_error * rng.standard_t(len(seed_means) - 1, (20, len(means), 1))
    return np.percentile(means.reshape(-1, differences.shape[1]), [2.5, 97.5], axis=0)


def tabulate_scores(
    scores: dict[str, np.ndarray], results: dict[str, list[dict[str, Any]]]
) -> list[dict[str, str]]:
    """`scores` has a (seeds, documents, 3) array for each method."""
    table = []
    for name, values in scores.items():
        row = {"": name}
        for column, by_seed in zip(ROUGE, values.mean(1).T, strict=True):
            row[column] = ", ".join(f"{score:.2f}" for score in by_seed)
        if name in results:
            row["s/step"] = f"{statistics.fmean(r['seconds_per_step'] for r in results[name]):.3f}"
        table.append(row)
    if "plain" in scores:
        gains = scores["seqco"] - scores["plain"]
        intervals = {"gain, 95% interval": compute_bootstrap_interval(gains.mean(0))}
        if len(gains) > 1:
            interval = compute_bootstrap_interval(gains.mean(0), gains.mean(1))
            intervals["gain, over seeds and documents"] = interval
        for name, interval in intervals.items():
            row = {"": name}
            for column, mean, low, high in zip(ROUGE, gains.mean((0, 1)), *interval, strict=True):
                row[column] = f"{mean:+.2f} [{low:+.2f}, {high:+.2f}]"
            table.append(row)
    return table
