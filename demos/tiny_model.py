"""A word-level tokenizer and a tiny Llama, pretrained on the CPU, for the synthetic demos."""

import json
import random
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tqdm import trange

from runtime import rewards

END = "</s>"
HEAD_SIZE = 32
# The pretraining loop runs over `iterate(steps, objects)`, which may save and restore `objects`.
Iterate = Callable[[Iterable[int], dict[str, Any]], Iterable[int]]
# Maps the completed fraction of training to a batch of (prompt words, completion words).
SampleBatch = Callable[[float], list[tuple[list[str], list[str]]]]


def build_tokenizer(vocabulary: Sequence[str]) -> Any:
    """Return a tokenizer that matches the longest word of `vocabulary`, which must include END."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    token_ids = {word: index for index, word in enumerate(vocabulary)}
    pattern = "|".join([*map(re.escape, sorted(vocabulary, key=len, reverse=True)), r"[\s\S]"])
    tokenizer = Tokenizer(models.WordLevel(token_ids, unk_token=END))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END)


def build_model(
    vocabulary: Sequence[str],
    hidden_size: int = 96,
    intermediate_size: int = 256,
    layer_count: int = 2,
    max_length: int = 256,
) -> Any:
    """Return a randomly initialized Llama. Every call gives the same weights."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(vocabulary), hidden_size=hidden_size, intermediate_size=intermediate_size,
        num_hidden_layers=layer_count, num_attention_heads=hidden_size // HEAD_SIZE,
        max_position_embeddings=max_length, bos_token_id=None, eos_token_id=vocabulary.index(END),
    )  # fmt: skip
    return LlamaForCausalLM(config)


def pretrain_model(
    model: Any,
    vocabulary: Sequence[str],
    sample_batch: SampleBatch,
    step_count: int,
    rng: random.Random,
    iterate: Iterate = lambda items, _: items,
    lr: float = 2e-3,
) -> None:
    """Minimize the cross-entropy of the completions. `sample_batch` must use no randomness but
    `rng`, which is checkpointed with the model."""
    token_ids = {word: index for index, word in enumerate(vocabulary)}
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    objects = dict(model=model, optimizer=optimizer, rng=rng)
    for step in iterate(trange(step_count, desc="pretraining a tiny model"), objects):
        progress = step / step_count
        batch = sample_batch(progress)
        rows = [torch.tensor([token_ids[word] for word in sum(pair, [])]) for pair in batch]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)  # (B, L)
        prompt_lengths = torch.tensor([len(prompt) for prompt, _ in batch])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < prompt_lengths[:, None], -100)
        start = int(prompt_lengths.min())
        logits = model(ids[:, :-1].clamp(min=0), use_cache=False).logits[:, start - 1 :]
        optimizer.zero_grad()
        F.cross_entropy(logits.flatten(0, 1), labels[:, start:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.param_groups[0]["lr"] = lr * min((step + 1) / 50, 1, 3 * (1 - progress))
        optimizer.step()


def save_task(
    directory: Path, model: Any, vocabulary: Sequence[str], splits: dict[str, list[dict[str, Any]]]
) -> None:
    """Write the model, its tokenizer, and SPLIT.json for each of `splits`."""
    model.save_pretrained(directory / "model")
    build_tokenizer(vocabulary).save_pretrained(directory / "model")
    for split_name, rows in splits.items():
        (directory / f"{split_name}.json").write_text(json.dumps(rows))


def get_settings(directory: Path) -> dict[str, Any]:
    """Return the options that name what `save_task` wrote, given a train and a test split."""
    return {
        "model": str(directory / "model"),
        "data": str(directory / "train.json"),
        "eval_data": str(directory / "test.json"),
        # By name, so that prompts get no instruction.
        "reward": f"{rewards.__file__}:compute_math_reward",
    }
