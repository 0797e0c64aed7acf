"""The tutorial's losses, from REINFORCE to the decoupled loss, on examples/minimal.py's task.

The policy is a table of logits with a row for each previous token, so that a run takes a second.
There is one process, and staleness is simulated: completions are sampled from an older table.
"""

import collections
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from examples.minimal import BATCH_SIZE, GROUP_SIZE, VOCAB_SIZE, compute_reward
from trainer import compute_group_advantages, decoupled_ppo_loss

LENGTH, CLIP = 8, 0.2


@dataclass
class Batch:
    """S = BATCH_SIZE * GROUP_SIZE completions of LENGTH tokens."""

    rewards: Tensor  # (S, 1)
    advantages: Tensor  # (S, 1)
    logp_behav: Tensor  # (S, LENGTH), under the weights that sampled each token
    logp_prox: Tensor  # (S, LENGTH), under the weights at the start of this step


def compute_reinforce_loss(logp: Tensor, batch: Batch) -> Tensor:
    return -batch.rewards * logp


def compute_baseline_loss(logp: Tensor, batch: Batch) -> Tensor:
    return -batch.advantages * logp


def compute_unclipped_loss(logp: Tensor, batch: Batch) -> Tensor:
    return -batch.advantages * (logp - batch.logp_behav).exp()


def compute_ppo_loss(logp: Tensor, batch: Batch) -> Tensor:
    ratio = (logp - batch.logp_behav).exp()
    clipped_ratio = ratio.clamp(1 - CLIP, 1 + CLIP)
    return -torch.minimum(ratio * batch.advantages, clipped_ratio * batch.advantages)


def compute_decoupled_loss(logp: Tensor, batch: Batch) -> Tensor:
    return decoupled_ppo_loss(logp, batch.logp_prox, batch.logp_behav, batch.advantages, CLIP)


def sample_sequences(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Return (S, 1 + LENGTH) token ids: a prompt of one token, and its completion."""
    prompts = torch.randint(VOCAB_SIZE, (BATCH_SIZE, 1), generator=generator)
    columns, probabilities = [prompts.repeat_interleave(GROUP_SIZE, 0)], logits.softmax(1)
    for _ in range(LENGTH):
        columns.append(torch.multinomial(probabilities[columns[-1][:, 0]], 1, generator=generator))
    return torch.cat(columns, 1)


def compute_logps(logits: Tensor, ids: Tensor) -> Tensor:
    return logits.log_softmax(1)[ids[:, :-1], ids[:, 1:]]  # (S, LENGTH)


def compute_accuracy(logits: Tensor) -> float:
    """Return the exact probability of the correct next token, averaged over previous tokens."""
    return logits.softmax(1).roll(-1, 1).diagonal().mean().item()


def train_policy(
    compute_loss: Callable[[Tensor, Batch], Tensor],
    *,
    lr: float,
    steps: int,
    updates_per_step: int = 1,
    age: int = 0,
    seed: int = 0,
) -> list[float]:
    """Return the accuracy after each step. Completions come from weights `age` steps old."""
    generator = torch.Generator().manual_seed(seed)
    logits = torch.zeros(VOCAB_SIZE, VOCAB_SIZE, requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr, fused=True)
    versions, accuracies = collections.deque[Tensor](maxlen=age + 1), []
    for _ in range(steps):
        versions.append(logits.detach().clone())
        ids = sample_sequences(versions[0], generator)
        rewards = torch.tensor([compute_reward(sequence) for sequence in ids.tolist()])
        advantages = [compute_group_advantages(r, "grpo") for r in rewards.split(GROUP_SIZE)]
        batch = Batch(
            rewards[:, None],
            torch.cat(advantages).float()[:, None],
            logp_behav=compute_logps(versions[0], ids),
            logp_prox=compute_logps(versions[-1], ids),
        )
        for _ in range(updates_per_step):
            optimizer.zero_grad()
            compute_loss(compute_logps(logits, ids), batch).mean().backward()
            optimizer.step()
        accuracies.append(compute_accuracy(logits))
    return accuracies
