"""Prune T5-small until 1,000 fine-tuning steps take minutes on one CPU core.

    python -m benchmarks.seqco_model --data train.jsonl --out t5-pruned

It keeps two layers of each stack, the most important heads and feed-forward units, and the tokens
that are frequent in --data. Pruning damages copying, so the model is then trained to copy
sentences of the documents. It is never trained on a summary.
"""

import copy
import itertools
import json
import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tyro
from tokenizers import Tokenizer
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, PreTrainedTokenizerFast

import seqco
from demos.seqco.dataset import make_examples, split_sentences
from demos.seqco.options import PLAIN
from runtime import data_loading, processes, reporting
from seqco import View

MODEL_NAME = "google-t5/t5-small"
# Of 20 choices, these layers had the lowest NLL for copying a sentence of a training document.
ENCODER_LAYERS, DECODER_LAYERS = (0, 5), (0, 3)
HEAD_COUNT, FEED_FORWARD_SIZE, FREQUENT_TOKEN_COUNT = 4, 512, 4000

GetBatch = Callable[[int], list[tuple[View, View]]]


def prune_vocabulary(model: Any, tokenizer: Any, texts: list[str]) -> Any:
    """Return the new tokenizer. It splits a removed token into shorter ones."""
    counts = Counter(itertools.chain(*tokenizer(texts, verbose=False).input_ids))
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    pieces = definition["model"]["vocab"]
    ids = {i for i, _ in counts.most_common(FREQUENT_TOKEN_COUNT)}
    ids |= {0, 1, 2} | {i for i, (piece, _) in enumerate(pieces) if len(piece) == 1}
    definition["model"]["vocab"] = [pieces[i] for i in sorted(ids)]
    definition["added_tokens"] = [token for token in definition["added_tokens"] if token["id"] < 3]
    embeddings = model.shared.weight.data[sorted(ids)]
    model.resize_token_embeddings(len(ids)).weight.data.copy_(embeddings)
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(definition)),
        pad_token="<pad>", eos_token="</s>", unk_token="<unk>",
    )  # fmt: skip


def make_copying_task(tokenizer: Any, documents: list[str], batch_size: int) -> GetBatch:
    """The input is two consecutive sentences, and the label is one of them."""
    pairs = [pair for text in documents for pair in itertools.pairwise(split_sentences(text))]
    pairs.sort(key=lambda pair: len("".join(pair)))  # to minimize padding

    def encode_texts(texts: list[str]) -> View:
        batch = tokenizer(texts, padding=True, truncation=True, max_length=96, return_tensors="pt")
        return View(batch.input_ids, batch.attention_mask.bool())

    def get_batch(step: int) -> list[tuple[View, View]]:
        rng = random.Random(step)
        batch = pairs[rng.randrange(max(1, len(pairs) - batch_size)) :][:batch_size]
        inputs = encode_texts(["summarize: " + " ".join(pair) for pair in batch])
        return [(inputs, encode_texts([rng.choice(pair) for pair in batch]))]

    return get_batch


def compute_importances(model: Any, get_batch: GetBatch) -> dict[str, Tensor]:
    """For each input unit of each output projection, the first-order change in NLL without it."""
    learner = seqco.SeqCo(model, seqco.Settings(**PLAIN)).eval()
    weights = {n: p for n, p in model.named_parameters() if n.endswith((".o.weight", ".wo.weight"))}
    importances = {name: torch.zeros(weight.shape[1]) for name, weight in weights.items()}
    for step in range(8):
        gradients = torch.autograd.grad(learner(*get_batch(step)[0])[0], [*weights.values()])
        for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
            importances[name] += (weight.detach() * gradient).sum(0).abs()
    return importances


def prune_units(model: Any, importances: dict[str, Tensor]) -> Any:
    """Return a copy of `model` with HEAD_COUNT heads and FEED_FORWARD_SIZE units in each layer."""
    config, weights = copy.deepcopy(model.config), model.state_dict()
    for name, importance in importances.items():
        prefix, projection, _ = name.rsplit(".", 2)
        if projection == "wo":
            units, input_projections = importance.topk(FEED_FORWARD_SIZE).indices, ["wi"]
        else:
            if "SelfAttention" in name:  # a stack's layers share one position bias for each head
                stack = name.partition(".")[0]
                names = [n for n in importances if n.startswith(stack) and "SelfAttention" in n]
                importance = torch.stack([importances[n] for n in names]).sum(0)
            heads = importance.view(config.num_heads, -1).sum(1).topk(HEAD_COUNT).indices
            units = (heads[:, None] * config.d_kv + torch.arange(config.d_kv)).flatten()
            input_projections = ["q", "k", "v"]
            if (bias_name := f"{prefix}.relative_attention_bias.weight") in weights:
                weights[bias_name] = weights[bias_name][:, heads]
        weights[name] = weights[name][:, units]
        for input_name in (f"{prefix}.{letters}.weight" for letters in input_projections):
            weights[input_name] = weights[input_name][units]
    config.num_heads, config.d_ff = HEAD_COUNT, FEED_FORWARD_SIZE
    pruned = AutoModelForSeq2SeqLM.from_config(config)
    pruned.load_state_dict(weights)
    return pruned


def main(data: str, out: str, steps: int = 300) -> None:
    """Write the pruned model and its tokenizer to `out`. `data` is the training split."""
    reporting.check_empty_directory(out)
    examples = make_examples(data_loading.read_rows(data, "train"), None, 1)
    documents = [example.document for example in examples]
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_pretrained(MODEL_NAME)
    for stack, layers in (model.encoder, ENCODER_LAYERS), (model.decoder, DECODER_LAYERS):
        stack.block = torch.nn.ModuleList(stack.block[index] for index in layers)
    model.config.num_layers = len(ENCODER_LAYERS)
    model.config.num_decoder_layers = len(DECODER_LAYERS)
    tokenizer = prune_vocabulary(model, AutoTokenizer.from_pretrained(MODEL_NAME), documents)
    get_batch = make_copying_task(tokenizer, documents, batch_size=6)
    model = prune_units(model, compute_importances(model, get_batch))
    learner = seqco.SeqCo(model, seqco.Settings(**PLAIN, label_smoothing=0))
    with tqdm(total=steps, desc="copying") as progress_bar:

        def log_step(nll: float, _: float) -> None:
            progress_bar.set_postfix(nll=nll, refresh=False)
            progress_bar.update()

        seqco.fine_tune(learner, get_batch, steps, 3e-3, log_step)
    model.config.dropout_rate = 0.0  # it costs CPU time, and the test trains for only 1 epoch
    model.save_pretrained(Path(out))
    tokenizer.save_pretrained(Path(out))


if __name__ == "__main__":
    processes.restart_with_cpu_settings()
    with reporting.exit_on_input_error():
        tyro.cli(main)
