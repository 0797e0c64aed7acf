"""Synthetic documents for SeqCo's demo, and a tiny untrained BART to summarize them.

Each sentence says who did what where. In the task "reports", the sentences are conflicting accounts
of one event, and the summary has the most frequent value of each field. In "bulletins", they are
separate events, and the summary restates the one marked as news.
"""

import itertools
import random
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import BartConfig, BartForConditionalGeneration, PreTrainedTokenizerFast, set_seed

WHO = "bakers farmers miners sailors teachers doctors weavers pilots".split()
DID = {"purchased": "buy", "repaired": "fix", "discovered": "find", "auctioned": "sell"}
WHAT = "boats clocks engines maps lamps wagons bells ropes".split()
WHERE = "north south east west".split()
OPENINGS = ["earlier", "once", "reportedly", "today"]  # the last marks the news
REPORT_FIELDS = [
    WHO + "actors brewers clerks drivers guards hunters judges masons".split(),
    [*DID, *"borrowed cleaned counted damaged hid lost moved ordered painted tested".split()],
    WHAT + "barrels carpets drums fences helmets kettles ladders mirrors".split(),
    WHERE + "castle desert forest harbor market meadow square station tunnel valley".split(),
]


def make_report(rng: random.Random) -> dict[str, str]:
    """In each field, 3 of the 8 sentences have the true value, and no other value has over 2."""
    event, columns = [], []
    for words in REPORT_FIELDS:
        true_value, first, second, third = rng.sample(words, 4)
        event.append(true_value)
        columns.append(rng.sample(3 * [true_value] + 2 * [first, second] + [third], 8))
    sentences = ["{} {} {} in the {} .".format(*values) for values in zip(*columns, strict=True)]
    return {"document": " ".join(sentences), "summary": "{3} {0} {1} {2} .".format(*event)}


def make_bulletin(rng: random.Random) -> dict[str, str]:
    count = rng.randint(2, 4)
    events = [[rng.choice(list(words)) for words in (WHO, DID, WHAT, WHERE)] for _ in range(count)]
    news = rng.randrange(count)
    sentences = [
        f"{OPENINGS[3 if i == news else rng.randrange(3)]} the {who} {did} {what} in the {where} ."
        for i, (who, did, what, where) in enumerate(events)
    ]
    who, did, what, where = events[news]
    return {"document": " ".join(sentences), "summary": f"{where} {who} {DID[did]} {what} ."}


def make_rows(seed: int, task: str) -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """Return training and test rows."""
    # 8,000 reports would give a ROUGE-1 of 97. With fewer, generalization limits the score.
    make_row, row_count = (make_report, 800) if task == "reports" else (make_bulletin, 8000)
    rng = random.Random(seed)
    return [make_row(rng) for _ in range(row_count)], [make_row(rng) for _ in range(200)]


def make(directory: Path, seed: int) -> None:
    """Save the untrained model and its tokenizer in `directory`."""
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    words = [*special.values(), *itertools.chain(*REPORT_FIELDS), *DID.values(), *OPENINGS]
    words += ["the", "in", "."]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", None, [("<s>", 0), ("</s>", 2)]
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(directory)
    config = BartConfig(
        vocab_size=len(words), d_model=64, max_position_embeddings=128, dropout=0.0, init_std=0.1,
        encoder_layers=2, encoder_attention_heads=4, encoder_ffn_dim=128,
        decoder_layers=2, decoder_attention_heads=4, decoder_ffn_dim=128,
    )  # fmt: skip
    set_seed(seed)
    BartForConditionalGeneration(config).save_pretrained(directory)
