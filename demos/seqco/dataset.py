"""Read documents and summaries, hold some out, and count each row that is not used."""

import random
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from demos.seqco.options import Options
from runtime import data_loading, reporting

# CNN/DailyMail, XSum, SciTLDR, and a common fourth.
LAYOUTS = [
    ("article", "highlights"),
    ("document", "summary"),
    ("source", "target"),
    ("text", "summary"),
]
# Chinese and Japanese put no space after the end of a sentence.
SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?।؟])\s+|\s*\n\s*|(?<=[。！？])(?![。！？”」』）])\s*")


class Example(NamedTuple):
    document: str
    lead: str  # its first sentences
    summaries: list[str]  # the first is trained on, and a test takes the best match


@dataclass
class Dataset:
    train: list[Example] = field(default_factory=list)
    test: list[Example] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # of what was skipped or truncated

    def record_count(self, description: str, count: int) -> None:
        if count:
            self.counts[description] = count
            print(f"{count:,} {description}", flush=True)


def split_sentences(text: str, max_splits: int = 0) -> list[str]:
    return SENTENCE_BOUNDARY.split(text.strip(), maxsplit=max_splits)


def make_example(document: Any, summary: Any, lead_count: int) -> Example:
    # Splitting is slow, and only the lead is needed as sentences.
    parts = split_sentences(document, lead_count) if isinstance(document, str) else document
    summaries = [summary] if isinstance(summary, str) else summary
    for texts in parts, summaries:
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            raise ValueError("the document and the summary must be text, or lists of text")
    parts = [part for part in parts if part.strip()]
    summaries = [text.strip() for text in summaries if text.strip()]
    if not parts or not summaries:
        raise ValueError("the document or the summary is empty")
    texts = document if isinstance(document, str) else " ".join(parts), " ".join(parts[:lead_count])
    document, lead = (" ".join(text.split()) for text in texts)
    return Example(document, lead, summaries)


def make_examples(
    rows: list[Any], columns: tuple[str, str] | None, lead_count: int
) -> list[Example]:
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise ValueError("expected rows with named columns")
    layouts = ([data_loading.find_column(rows[0], (name,)) for name in pair] for pair in LAYOUTS)
    names = columns or next((pair for pair in layouts if set(pair) <= rows[0].keys()), None)
    if not names:
        raise ValueError(f"name two of its columns {list(rows[0])} by --columns DOCUMENT SUMMARY")
    examples = []
    for row_number, row in enumerate(rows, 1):
        with reporting.prefix_errors(f"row {row_number}"):
            document, summary = (data_loading.get_cell(row, name, "--columns") for name in names)
            examples.append(make_example(document, summary, lead_count))
    return examples


def load_dataset(options: Options) -> Dataset:
    """No training document is among the test documents, or elsewhere in --eval-data."""
    dataset, data, moved_count = Dataset(), options.data, 0

    def read_examples(flag: str, source: str, split: str) -> list[Example]:
        with reporting.announce_reading(flag, source):
            rows = data_loading.read_rows(source, split)
            if not Path(source).is_file():  # a published set's few empty rows cannot be fixed
                row_count, rows = len(rows), [row for row in rows if "" not in row.values()]
                description = f"rows of {flag} have an empty cell, and are skipped"
                dataset.record_count(description, row_count - len(rows))
            return make_examples(rows, options.columns, options.lead)

    if not data:
        from demos.seqco import bulletins

        splits = bulletins.make_rows(options.seed, options.task)
        train, test = (make_examples(rows, None, options.lead) for rows in splits)
    elif options.eval_data or not Path(data).is_file():
        train = read_examples("--data", data, "train")
        source = options.eval_data or data.partition("@")[0] + "@test"
        test = read_examples("--eval-data", source, "test")
    else:
        train = read_examples("--data", data, "train")
        moved_count = min(max(1, len(train) // 10), options.test_documents)
        test = select_examples(train, moved_count)
    test_documents = {example.document for example in test}
    dataset.train = [example for example in train if example.document not in test_documents]
    if not dataset.train:
        raise ValueError("no document is left to train on once those of the test are taken out")
    dataset.record_count(
        "training rows have a held-out document, and are skipped",
        len(train) - len(dataset.train) - moved_count,
    )
    dataset.test = select_examples(test, options.test_documents)
    dataset.test.sort(key=lambda example: len(example.document))  # to minimize padding
    description = "test rows are over --test-documents, and are skipped"
    dataset.record_count(description, len(test) - len(dataset.test))
    return dataset


def select_examples(examples: list[Example], count: int) -> list[Example]:
    """Select by a hash of the content, so that adding or moving other rows barely changes it."""
    return sorted(examples, key=lambda e: zlib.crc32(e.document.encode(errors="replace")))[:count]


def plan_batches(examples: list[Example], size: int, steps: int, seed: int) -> list[list[Example]]:
    """Shuffle, with documents of similar length together to minimize padding."""
    rng, batches = random.Random(seed), list[list[Example]]()
    while len(batches) < steps:
        order = rng.sample(examples, len(examples))
        for start in range(0, len(order), 16 * size):
            pool = sorted(order[start : start + 16 * size], key=lambda e: len(e.document))
            pool_batches = [pool[i : i + size] for i in range(0, len(pool), size)]
            batches += rng.sample(pool_batches, len(pool_batches))
    return batches[:steps]
