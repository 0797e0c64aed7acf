"""PPO at staleness 0 on a tiny transformer, in one process, for sweeps of hundreds of runs.

The trainer and the critic are those of async_ppo.py, whose launch would take longer than a run.
Prompts have one length and completions another, so there is no tokenizer and no end token.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rollout import Sample
from runtime.critic import Critic
from runtime.random_model import build_random_model
from trainer import PPOConfig, Trainer

# B = sequences, P = prompt length, T = completion length, V = vocabulary size
RewardFunction = Callable[[Tensor], Tensor]  # (B, P + T) token ids -> (B,)

# The paper's PPO. One micro-batch holds a whole batch.
make_ppo_config = functools.partial(
    PPOConfig, normalise="batch", minibatches=4, kl_coef=0.1, micro_batch_tokens=2**16
)


def build_tiny_model(vocab_size: int, layer_count: int) -> Any:
    shape = {"hidden_size": 64, "intermediate_size": 128, "tie_word_embeddings": False}
    return build_random_model(
        "toy", vocab_size=vocab_size, num_hidden_layers=layer_count, **shape
    ).eval()


def compute_distributions(model: Any, ids: Tensor, completion_length: int) -> Tensor:
    """Return the (B, T, V) log-probs from which each completion token of `ids` is drawn."""
    logits = model(ids[:, :-1], use_cache=False, logits_to_keep=completion_length).logits
    return logits.log_softmax(2)


def select_token_logps(distributions: Tensor, ids: Tensor) -> Tensor:
    """Return the (B, T) log-probs of the completion tokens of `ids`."""
    return distributions.gather(2, ids[:, -distributions.shape[1] :, None])[:, :, 0]


@torch.no_grad()
def sample_completions(
    model: Any, prompts: Tensor, completion_length: int, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Return the (B, P + T) token ids, and the (B, T, V) log-probs that were sampled from."""
    columns, distributions, cache = [prompts], [], None
    for _ in range(completion_length):
        output = model(columns[-1], past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache = output.past_key_values
        distributions.append(output.logits[:, 0].log_softmax(1))
        columns.append(distributions[-1].exp().multinomial(1, generator=generator))
    return torch.cat(columns, 1), torch.stack(distributions, 1)


def run_ppo_steps(
    policy: Any,
    config: PPOConfig,
    sample_prompts: Callable[[], Tensor],
    compute_rewards: RewardFunction,
) -> Iterator[dict[str, Any]]:
    """Train `policy` in place for `config.steps`, and yield each step's metrics.

    The critic is the baseline, so each prompt has one completion, of `config.max_new_tokens`.
    """
    critic = Critic(copy.deepcopy(policy), config, verify=False)
    trainer, length = Trainer(policy, config, critic=critic), config.max_new_tokens
    for version in range(config.steps):
        ids, distributions = sample_completions(policy, sample_prompts(), length)
        columns = ids, select_token_logps(distributions, ids), compute_rewards(ids)
        versions, mask = [version] * length, [True] * length
        yield trainer.step([
            [Sample(row[:-length], row[-length:], logps, versions, mask, reward=reward)]
            for row, logps, reward in zip(*(column.tolist() for column in columns), strict=True)
        ])  # fmt: skip
