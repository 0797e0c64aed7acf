"""A critic and GAE, for the PPO of "Is DPO Superior to PPO for LLM Alignment?" (arXiv 2404.10719).

AReaL has no critic, which is the special case of values that are all zero. Tokens outside the loss
mask, such as a tool's output, are not actions, so GAE skips them. The value normalizer's constants
come from the authors' code, but not their floor of 0.01 on the variance: with small rewards, it
makes the critic's errors larger than the rewards.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import trainer
from packing import PackedForward
from runtime import model_probe
from trainer import Example, Groups, PPOConfig

ROUNDING_ERROR = 1e-6  # relative to the mean return


def compute_gae(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Generalized advantage estimation over one completion. The value after its last token is 0."""
    td_errors = rewards + gamma * F.pad(values, (0, 1))[1:] - values
    return trainer.compute_returns(td_errors, gamma * gae_lambda)


def compute_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Return each token's loss. Moving more than `clip` from `old_values` does not reduce it."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


class ValueNormalizer:
    """The critic predicts returns in units of their moving mean and standard deviation.

    Its learning rate and its clip are then independent of the reward's scale.
    """

    DECAY, FALLBACK_STD, MAX_MAGNITUDE = 0.99995, 0.1, 5.0

    def __init__(self) -> None:
        # Moving averages of 1, x and x^2. Dividing by the first corrects their bias towards zero.
        self.moments = torch.zeros(3, dtype=torch.float64)

    def compute_moments(self, returns: Tensor) -> Tensor:
        return torch.stack([returns.double().pow(power).mean() for power in range(3)])

    def update_moments(self, returns: Tensor) -> None:
        moments = self.compute_moments(returns)
        if moments.isfinite().all():  # one NaN would stay in the averages permanently
            self.moments.lerp_(moments, 1 - self.DECAY)

    def get_mean_and_std(self) -> tuple[float, float]:
        weight, total, squares = self.moments.tolist()
        if not weight:
            return 0.0, 1.0
        mean = total / weight
        std = max(0.0, squares / weight - mean * mean) ** 0.5
        return mean, std if std > ROUNDING_ERROR * abs(mean) else self.FALLBACK_STD

    def normalize_returns(self, returns: Tensor) -> Tensor:
        mean, std = self.get_mean_and_std()
        deviations = returns.double() - mean
        # Adam would train the critic on rounding errors as fast as on real deviations.
        deviations[deviations.abs() <= ROUNDING_ERROR * abs(mean)] = 0
        return (deviations / std).clamp(-self.MAX_MAGNITUDE, self.MAX_MAGNITUDE).float()

    def denormalize_values(self, values: Tensor) -> Tensor:
        mean, std = self.get_mean_and_std()
        return values.double() * std + mean


class ValueForward(PackedForward):
    """A language model without its output head, and a value head that is initialized to zero."""

    def __init__(self, model: Any, compile: bool) -> None:
        super().__init__(model.base_model, compile=compile, verify=False)
        self.head = nn.Linear(model.config.hidden_size, 1)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def apply_head(self, states: Tensor, target_ids: Tensor) -> Tensor:
        values = self.head(states)[:, 0]  # (T,)
        return values.to(torch.float32, copy=True)  # FSDP warns about an output that is a view


class Critic:
    """The `critic` argument of `trainer.Trainer`. `lr` defaults to half of `config.lr`.

    It needs a model that packing supports. `verify=False` says that the caller has checked that.
    """

    def __init__(
        self,
        model: Any,
        config: PPOConfig,
        device: str = "cpu",
        lr: float | None = None,
        value_clip: float = 0.2,
        verify: bool = True,
    ) -> None:
        if verify and (mismatch := model_probe.Probe(model).find_packing_mismatch()):
            raise ValueError(f"a critic needs packing, which {mismatch}")
        self.config, self.device, self.value_clip = config, device, value_clip
        self.lr = config.lr / 2 if lr is None else lr
        network = ValueForward(model.eval(), config.compile and device == "cuda")
        self.network = trainer.apply_fsdp(network, config, device)
        self.optimizer = trainer.create_optimizer(self.network, config)
        self.normalizer = ValueNormalizer()  # sharded_batch.py replaces these three
        self.split_batch, self.forward_batch = trainer.split_micro_batches, trainer.forward_batch
        # For the current batch: each example's old values and returns, both normalized.
        self.targets: dict[Example, Tensor] = {}

    def estimate_advantages(self, batch: Groups, token_rewards: list[Tensor]) -> list[Tensor]:
        """Collective. Return GAE for each example, and keep the returns for `train_step`."""
        config, advantages, returns = self.config, [], []
        old_values = self.forward_batch(self.network, batch, config, self.device)
        for rewards, normalized in zip(token_rewards, old_values, strict=True):
            values = self.normalizer.denormalize_values(normalized)
            advantages.append(compute_gae(rewards, values, config.gamma, config.gae_lambda))
            returns.append(advantages[-1] + values)
        self.normalizer.update_moments(torch.cat(returns))
        self.targets = {
            example: torch.stack([old, self.normalizer.normalize_returns(new)], dim=1)  # (T, 2)
            for example, old, new in zip(itertools.chain(*batch), old_values, returns, strict=True)
        }
        return advantages

    def train_step(
        self, minibatches: list[Groups], token_counts: list[int], lr_scale: float
    ) -> dict[str, Any]:
        """Collective. Take one optimizer step for each minibatch, and return the metrics."""
        config, network = self.config, self.network
        _, world_size = trainer.get_rank_and_world_size()
        loss_sum = torch.zeros((), device=self.device)
        for minibatch, token_count in zip(minibatches, token_counts, strict=True):
            split = self.split_batch(network, minibatch, config.micro_batch_tokens)
            for examples in trainer.accumulate_gradients(network, split, config):
                values = network.forward_sequences(examples)
                targets = [torch.zeros(1, 2) if e.is_dummy else self.targets[e] for e in examples]
                old_values, returns = network.copy_to_device(torch.cat(targets)).T
                loss = compute_value_loss(values, old_values, returns, self.value_clip).sum()
                loss = loss * (not examples[0].is_dummy)
                (loss * world_size / token_count).backward()
                loss_sum += loss.detach()
            trainer.step_optimizer(self.optimizer, self.lr * lr_scale, config.max_grad_norm)
        total = trainer.sum_over_ranks(loss_sum).item()
        return {"value_loss": trainer.divide_or_none(total, sum(token_counts))}

    def get_state(self) -> dict[str, Any]:
        state = trainer.get_training_state(self.network, self.optimizer)
        # The checkpoint format names the language model's parameters `body.*`.
        renamed = {name.replace("model.", "body.", 1): entry for name, entry in state.items()}
        return {"critic": renamed, "value_moments": self.normalizer.moments}
