"""A synthetic language, its exact reward, and preference pairs at any distance from the policy.

The language is a random bigram model, on which a tiny transformer is pretrained: the reference.
Each token has a score, as in a sentiment lexicon, and the true reward is a completion's sum.
The pairs are sampled from a second bigram model, the writer, whose logits are the language's
rotated towards independent ones by an angle. That keeps its entropy about the same.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

import dpo
from benchmarks.synchronous_ppo import (
    build_tiny_model,
    compute_distributions,
    sample_completions,
    select_token_logps,
)

VOCAB_SIZE, COMPLETION_LENGTH = 32, 8  # a prompt is one token
PRETRAINING_STEPS, EVALUATION_SAMPLES = 150, 384


def sample_bigram_logits() -> Tensor:
    """Return (V, V) logits of the next token. The shared row makes some tokens rare."""
    return torch.randn(VOCAB_SIZE) + torch.randn(VOCAB_SIZE, VOCAB_SIZE)


def sample_prompts(count: int) -> Tensor:
    return torch.randint(VOCAB_SIZE, (count, 1))


def sample_bigram_text(logits: Tensor, prompts: Tensor) -> Tensor:
    columns = [prompts]
    for _ in range(COMPLETION_LENGTH):
        columns.append(logits[columns[-1][:, 0]].softmax(1).multinomial(1))
    return torch.cat(columns, 1)  # (B, 1 + T)


def compute_optimum(logits: Tensor, token_scores: Tensor, beta: float) -> tuple[float, float]:
    """Return the exact reward and KL of the policy proportional to bigram * exp(reward / beta)."""
    inverse_beta = torch.tensor(1 / beta, dtype=torch.float64, requires_grad=True)
    log_weights = logits.double().log_softmax(1) + inverse_beta * token_scores.double()
    log_partitions = torch.zeros(len(logits))  # by previous token, over the remaining tokens
    for _ in range(COMPLETION_LENGTH):
        log_partitions = (log_weights + log_partitions).logsumexp(1)
    (reward,) = torch.autograd.grad(log_partitions.mean(), inverse_beta)
    return reward.item(), reward.item() / beta - log_partitions.mean().item()


def stack_pairs(pairs: list[dpo.Pair]) -> Tensor:
    return torch.tensor([ids for pair in pairs for ids in (pair.chosen, pair.rejected)])


def compute_pair_logps(model: Any, pairs: list[dpo.Pair]) -> Tensor:
    ids = stack_pairs(pairs)
    distributions = compute_distributions(model, ids, COMPLETION_LENGTH)
    return select_token_logps(distributions, ids).sum(1).view(-1, 2)


class RewardModel(nn.Module):
    """The reference's layers, and a linear head on an end token that is appended to the text."""

    def __init__(self, reference: Any) -> None:
        super().__init__()
        size, std = reference.config.hidden_size, reference.config.initializer_range
        self.body, self.head = copy.deepcopy(reference.base_model), nn.Linear(size, 1, bias=False)
        self.end_embedding = nn.Parameter(std * torch.randn(size))
        nn.init.normal_(self.head.weight, std=std)

    def forward(self, ids: Tensor) -> Tensor:
        parts = [self.body.embed_tokens(ids), self.end_embedding.expand(len(ids), 1, -1)]
        states = self.body(inputs_embeds=torch.cat(parts, 1), use_cache=False).last_hidden_state
        return self.head(states[:, -1])[:, 0]

    def score_pairs(self, pairs: list[dpo.Pair]) -> Tensor:
        return self(stack_pairs(pairs)).view(-1, 2)


class LexiconTask:
    """The true reward has mean 0 and standard deviation 1 on the language."""

    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.logits, self.other_logits = sample_bigram_logits(), sample_bigram_logits()
        self.token_scores = torch.randn(VOCAB_SIZE)
        rewards = self.compute_rewards(sample_bigram_text(self.logits, sample_prompts(2**15)))
        self.token_scores = (self.token_scores - rewards.mean() / COMPLETION_LENGTH) / rewards.std()
        self.reference = self.pretrain_reference()

    def pretrain_reference(self) -> Any:
        model = build_tiny_model(VOCAB_SIZE, layer_count=1)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for lr in torch.linspace(5e-3, 0, PRETRAINING_STEPS).tolist():
            ids = sample_bigram_text(self.logits, sample_prompts(64))
            targets = self.logits[ids[:, :-1]].softmax(2)  # soft targets need far fewer steps
            loss = -(targets * compute_distributions(model, ids, COMPLETION_LENGTH)).sum(2).mean()
            loss.backward()
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
        return model

    def compute_rewards(self, ids: Tensor) -> Tensor:
        return self.token_scores[ids[:, 1:]].sum(1)

    def get_writer_logits(self, angle: float) -> Tensor:
        """`angle` is in degrees: 0 is the language, 90 is independent, and 180 its opposite."""
        radians = math.radians(angle)
        return math.cos(radians) * self.logits + math.sin(radians) * self.other_logits

    def sample_pairs(self, angle: float, count: int) -> list[dpo.Pair]:
        """The labels are noisy: they follow the Bradley-Terry model of the true reward."""
        logits, prompts = self.get_writer_logits(angle), sample_prompts(count)
        first, second = (sample_bigram_text(logits, prompts) for _ in range(2))
        margins = self.compute_rewards(first) - self.compute_rewards(second)
        is_first_chosen = margins.sigmoid().bernoulli().bool()[:, None]
        chosen, rejected = (
            first.where(is_first_chosen, second),
            second.where(is_first_chosen, first),
        )
        return [
            dpo.Pair(*sides, 1) for sides in zip(chosen.tolist(), rejected.tolist(), strict=True)
        ]

    @torch.no_grad()
    def measure_shift(self, angle: float, pairs: list[dpo.Pair]) -> float:
        """Return KL(writer || reference) in nats per completion, estimated on `pairs`."""
        ids = stack_pairs(pairs)
        writer_logps = self.get_writer_logits(angle).log_softmax(1)[ids[:, :-1], ids[:, 1:]].sum(1)
        return (writer_logps.mean() - compute_pair_logps(self.reference, pairs).mean()).item()

    @torch.no_grad()
    def evaluate_policy(self, policy: Any) -> dict[str, float]:
        """Sum over the vocabulary at each sampled prefix, which has less variance than sampling."""
        prompts = torch.arange(EVALUATION_SAMPLES)[:, None] % VOCAB_SIZE
        generator = torch.Generator().manual_seed(0)  # leaves the training's random state alone
        ids, logps = sample_completions(policy, prompts, COMPLETION_LENGTH, generator)
        log_ratios = logps - compute_distributions(self.reference, ids, COMPLETION_LENGTH)
        return {
            "reward": (logps.exp() * self.token_scores).sum((1, 2)).mean().item(),
            "KL": (logps.exp() * log_ratios).sum((1, 2)).mean().item(),
        }

    def compute_max_reward(self, max_kl: float) -> float:
        """Return the highest reward of any policy within `max_kl` of the language."""
        low, high = 1e-3, 1e3  # bounds on beta, whose KL decreases
        for _ in range(30):
            beta = math.sqrt(low * high)
            reward, kl = compute_optimum(self.logits, self.token_scores, beta)
            low, high = (beta, high) if kl > max_kl else (low, beta)
        return reward
