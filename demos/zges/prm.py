"""A process reward model in the layout of Qwen2.5-Math-PRM, loaded with no remote code.

It reads a question and an answer in which <extra_0> follows every step. A small head on the
language model's hidden state at each of those gives the probability of a correct completion.
Models trained here are saved in the same layout. This file needs torch and transformers alone.

ZGES (zges.py) searches with it. The settings for training it are this project's, not the paper's.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

SEPARATOR = "<extra_0>"
SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."  # Qwen's PRMs'
BATCH_TOKENS = 4096  # per pass, padding included


class Network(PreTrainedModel):
    base_model_prefix = "model"
    _supports_sdpa = True

    def __init__(self, config: Any, body: Any = None) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.model = body or AutoModel.from_config(config)
        if getattr(config, "attn_logit_softcapping", None):  # the default, SDPA, ignores that cap
            self.model.set_attn_implementation("eager")
        self.score = nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, 2))
        self.post_init()

    def forward(self, ids: Tensor, separator_mask: Tensor) -> Tensor:
        """(B, L) ids, padded on the right -> the log-odds at each separator, row by row."""
        hidden = self.model(input_ids=ids, use_cache=False).last_hidden_state
        logits = self.score(hidden[separator_mask]).float()
        return logits[:, 1] - logits[:, 0]


class ProcessRewardModel:
    def __init__(self, network: Any, tokenizer: Any) -> None:
        self.network, self.tokenizer = network.eval(), tokenizer
        self.separator = tokenizer.convert_tokens_to_ids(SEPARATOR)
        self.max_length = network.config.max_position_embeddings

    @classmethod
    def load(cls, name: str, dtype: torch.dtype = torch.float32) -> "ProcessRewardModel":
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if SEPARATOR not in tokenizer.get_vocab():
            raise ValueError(
                f"it has no {SEPARATOR} token, so it is not in Qwen2.5-Math-PRM's layout"
            )
        loaded: Any = Network.from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True
        )
        network, loading_info = loaded
        if missing := sorted(
            loading_info["missing_keys"]
        ):  # they would be random, and rank by noise
            raise ValueError(f"it has no {missing[0]}, so it is not in Qwen2.5-Math-PRM's layout")
        return cls(network, tokenizer)

    @classmethod
    def from_policy(cls, name: str, query_scale: float = 1.0) -> "ProcessRewardModel":
        """Return a language model's body under a new head, to be trained.

        `query_scale` multiplies the query projections. Every head of a tiny policy is saturated and
        passes almost no gradient, so it learns a new attention pattern only at a scale below 1.
        """
        body: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).base_model
        queries = [value for key, value in body.named_parameters() if ".q_proj." in key]
        if query_scale != 1 and not queries:
            raise ValueError(
                f"--prm-query-scale {query_scale} needs q_proj layers; {name} has none"
            )
        for parameter in queries:
            parameter.data *= query_scale
        tokenizer = AutoTokenizer.from_pretrained(name)
        tokenizer.add_tokens([SEPARATOR], special_tokens=True)
        body.resize_token_embeddings(
            max(len(tokenizer), body.config.vocab_size), mean_resizing=False
        )
        prm = cls(Network(body.config, body), tokenizer)
        # SEPARATOR replaces a newline, so it is initialized with the newline's embedding.
        embeddings = body.get_input_embeddings().weight.data
        embeddings[prm.separator] = embeddings[tokenizer.encode("\n", add_special_tokens=False)[-1]]
        return prm

    def save(self, directory: str | Path) -> None:
        self.network.save_pretrained(directory)
        self.tokenizer.save_pretrained(directory)

    def encode(self, question: str, steps: Sequence[str]) -> list[int]:
        def escape_separator(text: str) -> str:
            return text.replace(SEPARATOR, "<extra 0>")  # or the text could end a step

        answer = "".join(escape_separator(step).strip("\n") + SEPARATOR for step in steps)
        if self.tokenizer.chat_template:
            turns = {"system": SYSTEM, "user": escape_separator(question), "assistant": answer}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            ids = self.tokenizer.apply_chat_template(messages, return_dict=False)
        else:
            ids = self.tokenizer.encode(escape_separator(question) + answer, verbose=False)
        if (separator_count := ids.count(self.separator)) != len(steps):
            raise ValueError(
                f"the PRM's chat template kept {separator_count} of {len(steps)} steps"
            )
        if len(ids) > self.max_length:
            raise ValueError(
                f"a trace has {len(ids)} tokens, but the PRM reads at most {self.max_length}; "
                "lower --max-new-tokens"
            )
        return ids

    def compute_log_odds(self, sequences: list[list[int]]) -> Iterator[tuple[int, Tensor]]:
        """Yield each sequence's index and its steps' log-odds, longest first to limit padding."""
        order = sorted(range(len(sequences)), key=lambda i: -len(sequences[i]))
        start = 0
        while start < len(order):
            batch = order[start : start + max(1, BATCH_TOKENS // len(sequences[order[start]]))]
            start += len(batch)
            rows = [torch.tensor(sequences[i]) for i in batch]
            ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
            ids = ids.to(self.network.device)
            separator_mask = ids == self.separator
            odds = self.network(ids.clamp(min=0), separator_mask)
            yield from zip(batch, odds.split(separator_mask.sum(1).tolist()), strict=True)

    @torch.inference_mode()
    def __call__(
        self,
        questions: list[str],
        steps: list[list[str]],
        on_progress: Callable[[], None] = lambda: None,
    ) -> list[list[float]]:
        """Return the reward of every step of each completion, calling `on_progress` after each."""
        keys = list(zip(questions, map(tuple, steps), strict=True))
        distinct_keys, rewards = list(dict.fromkeys(keys)), {}  # beams often repeat a candidate
        for index, log_odds in self.compute_log_odds([self.encode(*key) for key in distinct_keys]):
            rewards[distinct_keys[index]] = log_odds.sigmoid().tolist()
            on_progress()
        return [rewards[key] for key in keys]

    def fit(
        self,
        questions: list[str],
        steps: list[list[str]],
        labels: list[list[float]],
        lr: float = 1e-5,
        epochs: int = 1,
        batch_size: int = 32,
        log: Callable[[float], Any] = print,
        iterate: Callable[[Iterable[Any], dict[str, Any]], Iterable[Any]] = lambda items, _: items,
    ) -> None:
        """Minimize binary cross-entropy at the end of each step, with linear decay of `lr`.

        The loop runs over `iterate(batches, objects)`, which may save and restore `objects`.
        """
        if not (lr > 0 and epochs >= 1 and labels):
            raise ValueError(f"expected labels, lr > 0 and epochs >= 1, got {lr=} and {epochs=}")
        if list(map(len, labels)) != list(map(len, steps)):
            raise ValueError("labels must have one value for each step")
        sequences = list(map(self.encode, questions, steps))
        optimizer = torch.optim.AdamW(self.network.parameters(), lr, fused=True)
        batches = [b for _ in range(epochs) for b in torch.randperm(len(labels)).split(batch_size)]
        objects = dict(network=self.network, optimizer=optimizer)
        for update, batch in iterate(enumerate(batches), objects):
            count, total = sum(len(labels[i]) for i in batch), 0.0
            size = max(1, BATCH_TOKENS // max(len(sequences[i]) for i in batch))
            for part in batch.split(size):  # one pass each, which bounds the memory
                order, odds = zip(*self.compute_log_odds([sequences[i] for i in part]), strict=True)
                targets = odds[0].new_tensor([label for i in order for label in labels[part[i]]])
                loss = F.binary_cross_entropy_with_logits(torch.cat(odds), targets, reduction="sum")
                (loss / count).backward()
                total += loss.item() / count
            nn.utils.clip_grad_norm_(self.network.parameters(), 1.0, error_if_nonfinite=True)
            optimizer.param_groups[0]["lr"] = lr * (1 - update / len(batches))
            optimizer.step()
            optimizer.zero_grad()
            log(total)
