"""Score completions with a transformers sequence classifier, in batches.

The classifier has its own tokenizer, so its input is text: the conversation in its chat template,
or without a template the prompt and the completion concatenated. demos/dpo trains reward models
through `encode_conversation` and `compute_scores` too, so inputs in RL match those in training.
"""

import asyncio
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from runtime import cpu_kernels
from runtime.models import enable_softcap, load_tokenizer
from runtime.vllm_compatibility import load_beside_vllm

Messages = list[dict[str, Any]]
MAX_BATCH_TOKENS = 4096  # per forward pass, padding included
BATCH_WAIT_SECONDS = 0.05  # how long the first request of a batch waits for others


def encode_conversation(
    tokenizer: Any, prompt: str | Messages, completion: str | Messages
) -> list[int]:
    prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    completion = (
        [{"role": "assistant", "content": completion}]
        if isinstance(completion, str)
        else completion
    )
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(prompt + completion, return_dict=False)
    texts = ["\n\n".join(message["content"] for message in part) for part in (prompt, completion)]
    return tokenizer.encode("".join(texts), verbose=False)


def compute_scores(model: PreTrainedModel, sequences: list[list[int]]) -> Tensor:
    """Return (B,) scores from one padded pass: the only logit, or the log-odds of label 1."""
    config, original_pad_token_id = model.config, model.config.pad_token_id
    if original_pad_token_id is None:
        # A decoder pools its last non-padding token, so pad with an id that ends no sequence.
        config.pad_token_id = min(set(range(len(sequences) + 1)) - {s[-1] for s in sequences})
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]  # (B, max length)
    input_ids = torch.full(mask.shape, config.pad_token_id or 0)
    input_ids[mask] = torch.tensor([token for sequence in sequences for token in sequence])
    logits = model(
        input_ids=input_ids.to(model.device), attention_mask=mask.to(model.device)
    ).logits
    config.pad_token_id = original_pad_token_id
    logits = logits.float()
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]


def get_max_input_length(config: Any, tokenizer: Any) -> int:
    return min(getattr(config, "max_position_embeddings", 10**9), tokenizer.model_max_length)


def validate_reward_model(name: str, max_new_tokens: int) -> int:
    """Raise ValueError unless `name` is a usable sequence classifier. Return its parameter count.

    transformers would otherwise add a randomly initialized head to any language model.
    """
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        max_length = get_max_input_length(config, load_tokenizer(name))
    except (OSError, ValueError) as error:
        raise ValueError(f"--reward-model {name}: {error}") from None
    if not any(
        architecture.endswith("ForSequenceClassification")
        for architecture in config.architectures or []
    ):
        raise ValueError(
            f"--reward-model {name} is a {config.architectures}, not a sequence classifier; "
            "`python dpo.py --method reward` trains one"
        )
    if config.num_labels > 2:
        raise ValueError(f"--reward-model {name} has {config.num_labels} labels, not 1 or 2")
    if max_new_tokens >= max_length:
        raise ValueError(
            f"--max-new-tokens is {max_new_tokens}, but --reward-model {name} reads at most "
            f"{max_length} tokens with the prompt"
        )
    with torch.device("meta"):
        model = load_beside_vllm(lambda: AutoModelForSequenceClassification.from_config(config))
    return model.num_parameters()


class RewardModel:
    def __init__(self, name: str, device: str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        disable_progress_bar()  # its lock is a semaphore, which a killed worker would leak
        self.tokenizer = load_tokenizer(name)
        self.model = load_beside_vllm(
            lambda: AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype)
        )
        enable_softcap(self.model).to(device).eval()
        if cpu_kernels.supports_onednn(device, dtype):
            cpu_kernels.patch_linear_layers(self.model)
        self.max_length = get_max_input_length(self.model.config, self.tokenizer)
        self.pending_requests: list[tuple[list[int], asyncio.Future[float]]] = []

    def encode_completion(self, prompt: str | Messages, completion: str) -> list[int]:
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":  # a prefill
            prompt, completion = prompt[:-1], prompt[-1]["content"] + completion
        ids = encode_conversation(self.tokenizer, prompt, completion)
        if len(ids) > self.max_length:  # truncation would score only a prefix
            raise ValueError(
                f"the prompt and completion have {len(ids)} tokens, but --reward-model "
                f"reads at most {self.max_length}; lower --max-prompt-tokens or --max-new-tokens"
            )
        return ids

    @torch.inference_mode()
    def score_sequences(self, sequences: list[list[int]]) -> list[float]:
        """Batch in order of decreasing length, to minimize padding."""
        indices = sorted(range(len(sequences)), key=lambda i: -len(sequences[i]))
        scores = torch.zeros(len(sequences))
        while indices:
            batch_size = max(1, MAX_BATCH_TOKENS // len(sequences[indices[0]]))
            batch, indices = indices[:batch_size], indices[batch_size:]
            scores[batch] = compute_scores(self.model, [sequences[i] for i in batch]).cpu()
        return scores.tolist()

    async def __call__(self, prompt: str | Messages, completion: str) -> float:
        """Calls within BATCH_WAIT_SECONDS of the first are scored as one batch."""
        ids, loop = self.encode_completion(prompt, completion), asyncio.get_running_loop()
        if not self.pending_requests:
            loop.call_later(BATCH_WAIT_SECONDS, self.score_pending_requests)
        self.pending_requests.append((ids, future := loop.create_future()))
        return await future

    def score_pending_requests(self) -> None:
        batch = [(ids, future) for ids, future in self.pending_requests if not future.cancelled()]
        self.pending_requests = []
        try:
            scores = self.score_sequences([ids for ids, _ in batch])
        except Exception as error:  # the event loop would only log it, and the callers would hang
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), score in zip(batch, scores, strict=True):
                future.set_result(score)
