"""Models and rewards that need no download."""

import json
import random
import zlib
from pathlib import Path
from typing import Any

from runtime.data_loading import Row
from runtime.random_model import build_random_model, save_with_tokenizer

DIGITS = 8  # in a list to sort


def sorting_task(folder: Path) -> dict[str, Any]:
    """Flags for sorting digits, with a model taught only until it gets one list in ten right."""
    import torch

    from runtime import models

    lists = [f"{n:0{DIGITS}}" for n in random.Random(0).sample(range(10**DIGITS), 60_000)]
    rows = [{"prompt": f"{digits}=", "answer": "".join(sorted(digits))} for digits in lists]
    (folder / "train.json").write_text(json.dumps(rows[1000:20_000]))
    (folder / "test.json").write_text(json.dumps(rows[:1000]))

    torch.manual_seed(0)
    model = build_random_model("toy")
    tokenizer = models.load_tokenizer(save_with_tokenizer(model, folder / "base"))
    texts = [row["prompt"] + row["answer"] + tokenizer.eos_token for row in rows[20_000:]]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for ids in torch.tensor(tokenizer(texts).input_ids).split(64):
        logps = model(ids[:, :-1]).logits.log_softmax(-1).gather(2, ids[:, 1:, None])
        answer_logps = logps[:, DIGITS:, 0].sum(1)
        if answer_logps.exp().mean() > 0.1:  # the chance of sampling the right answer
            break
        optimizer.zero_grad()
        (-answer_logps.mean()).backward()
        optimizer.step()
    return {
        "model": save_with_tokenizer(model, folder / "base"),
        "data": folder / "train.json",
        "eval_data": folder / "test.json",
        "reward": f"{__file__}:exact_reward",
        "max_new_tokens": DIGITS + 1,
    }


def hash_reward(completion: str, row: Row) -> float:
    """Differs within every group, so no pass can be skipped. There is nothing to learn from it."""
    return zlib.crc32(completion.encode()) / 2**32


def exact_reward(completion: str, row: Row) -> float:
    return float(completion == row["answer"])
