"""A seq2seq model with its tokenizer: load it, encode examples for it, and generate from it."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from transformers import AutoModelForSeq2SeqLM, logging

import seqco
from demos.seqco.dataset import Example
from demos.seqco.options import Options
from runtime import models, reporting
from runtime.config import format_flag
from seqco import View


class Summarizer:
    def __init__(self, options: Options, name: str) -> None:
        logging.disable_progress_bar()
        with reporting.prefix_errors(f"--model {name}"):
            self.model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
            self.tokenizer = models.load_tokenizer(name)
        self.options = options
        models.enable_softcap(self.model).to("cuda" if options.gpus else "cpu")
        default_prefix = "summarize: " if "t5" in self.model.config.model_type else ""
        self.prefix = default_prefix if options.prefix is None else options.prefix
        self.validate_lengths()
        self.set_special_tokens()
        # Saved with the model, so that its plain generate() decodes as it was tested.
        self.model.generation_config.update(
            num_beams=options.beams,
            do_sample=False,
            max_length=options.summary_tokens + 1,
            no_repeat_ngram_size=3,
        )

    def validate_lengths(self) -> None:
        options = self.options
        for stack, flag, length in [
            ("encoder", "--document-tokens", options.document_tokens),
            ("encoder", "--summary-tokens", options.summary_tokens),
            ("decoder", "--summary-tokens", options.summary_tokens + 1),
        ]:
            config = seqco.get_stack_config(self.model, stack)
            if length > (max_length := getattr(config, "max_position_embeddings", None) or length):
                raise ValueError(f"the model reads {max_length} tokens; lower {flag}")
        if (length := len(self.tokenizer.encode(self.prefix.strip()))) >= options.document_tokens:
            raise ValueError(
                f"--prefix {self.prefix!r} and the special tokens take {length} tokens, which "
                f"leaves none of --document-tokens {options.document_tokens} for the document"
            )

    def set_special_tokens(self) -> None:
        """Make generation start and end with the tokens that training uses."""
        tokenizer, config = self.tokenizer, self.model.config
        if getattr(tokenizer, "src_lang", None) and not getattr(tokenizer, "tgt_lang", None):
            tokenizer.tgt_lang = tokenizer.src_lang  # a summary is in its document's language
        self.end_id = find_first_id(tokenizer.eos_token_id, tokenizer.sep_token_id)
        self.pad_id = find_first_id(tokenizer.pad_token_id, self.end_id, 0)
        if config.model_type == "encoder-decoder":  # its halves, such as BERT, define neither
            start_ids = tokenizer.cls_token_id, tokenizer.bos_token_id, self.pad_id
            for name, ids in (
                ("pad_token_id", [self.pad_id]),
                ("decoder_start_token_id", start_ids),
            ):
                setattr(config, name, find_first_id(getattr(config, name, None), *ids))
        summary = self.pad_texts(self.encode_summaries(["a"], self.options.summary_tokens))
        generation = self.model.generation_config
        generation.decoder_start_token_id = int(seqco.shift_right(self.model, summary).values[0, 0])
        generation.eos_token_id = find_first_id(generation.eos_token_id, self.end_id)
        generation.pad_token_id = find_first_id(generation.pad_token_id, self.pad_id)

    def save_model(self, directory: Path) -> None:
        self.model.save_pretrained(directory)
        self.tokenizer.save_pretrained(directory)

    def encode_documents(self, texts: list[str], max_length: int) -> list[list[int]]:
        texts = [self.prefix + text for text in texts]
        return self.tokenizer(texts, truncation=True, max_length=max_length).input_ids

    def encode_summaries(self, texts: list[str], max_length: int) -> list[list[int]]:
        """Add the end token if the tokenizer does not, or the model would never learn to stop."""
        batch = self.tokenizer(text_target=texts, truncation=True, max_length=max_length)
        return [
            ids if self.end_id in (None, *ids) else [*ids[: max_length - 1], self.end_id]
            for ids in batch.input_ids
        ]

    def pad_texts(self, texts: list[list[int]]) -> View:
        ids = pad_sequence([*map(torch.tensor, texts)], batch_first=True, padding_value=self.pad_id)
        mask = torch.arange(ids.shape[1]) < torch.tensor([*map(len, texts)])[:, None]
        return View(ids.to(self.model.device), mask.to(self.model.device))

    def make_micro_batches(
        self, examples: list[Example], size: int | None = None
    ) -> list[tuple[View, View]]:
        options, pairs, size = self.options, [], size or self.options.micro_batch
        for start in range(0, len(examples), size):
            batch = examples[start : start + size]
            documents = self.encode_documents([e.document for e in batch], options.document_tokens)
            gold = self.encode_summaries([e.summaries[0] for e in batch], options.summary_tokens)
            pairs.append((self.pad_texts(documents), self.pad_texts(gold)))
        return pairs

    def count_lossy_texts(self, documents: list[str], summaries: list[str]) -> dict[str, int]:
        """Count the texts that lose content as they are encoded."""
        counts = Counter[str]()
        for name, option, texts, encode in [
            ("documents", "document_tokens", documents, self.encode_documents),
            ("summaries", "summary_tokens", summaries, self.encode_summaries),
        ]:
            flag, max_length = format_flag(option), getattr(self.options, option)
            for start in range(0, len(texts), 256):
                for ids in encode(texts[start : start + 256], max_length + 1):
                    counts[f"{name} are truncated to {flag}"] += len(ids) > max_length
                    unknown_count = ids.count(self.tokenizer.unk_token_id)
                    counts[f"{name} have over 25% unknown tokens"] += 4 * unknown_count > len(ids)
        return counts

    @torch.no_grad()
    def generate_summaries(
        self, examples: list[Example], exit_if_stopped: Callable[[], None]
    ) -> list[str]:
        texts = []
        for document, _ in tqdm(self.make_micro_batches(examples), "summarizing", unit="batch"):
            exit_if_stopped()
            tokens = self.model.generate(input_ids=document.values, attention_mask=document.mask)
            texts += self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
        return texts


def find_first_id(*token_ids: Any) -> Any:
    return next((token_id for token_id in token_ids if token_id is not None), None)
