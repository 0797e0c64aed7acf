"""Let each trainer rank hold only the samples that it trains on, with the gradient unchanged.

Every rank passes `Trainer.step` a list with an entry for each group of the batch, so minibatches
have the same groups as on one rank. An entry is empty if the rank has none of the group's samples.
Otherwise it has them all, and those of other ranks have a reward but no prompt and no tokens. A
rank without any sample passes one of those. Whatever depends on the whole batch is an all-reduce.
"""

import itertools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import trainer
from runtime.critic import ValueNormalizer
from trainer import Groups, MicroBatches, PPOConfig, SampleGroups, Trainer


def enable_sharded_batches(target: Trainer) -> None:
    """Call this before loading a checkpoint. The default group needs a backend for CPU tensors."""
    target.scale_advantages, target.sum_over_shards = scale_advantages, reduce_number
    target.count_samples = count_samples
    for owner in filter(None, [target, target.critic]):
        owner.split_batch, owner.forward_batch = split_micro_batches, forward_batch
    if target.critic:
        target.critic.normalizer = ShardedValueNormalizer()


def reduce_number(value: Any, operation: Any = dist.ReduceOp.SUM) -> Any:
    dist.all_reduce(tensor := torch.tensor(value, dtype=torch.float64), operation)
    return type(value)(tensor.item())


def count_samples(groups: SampleGroups) -> int:
    return reduce_number(sum(bool(sample.prompt) for group in groups for sample in group))


def split_micro_batches(network: Any, groups: Groups, capacity: int) -> MicroBatches:
    """Collective. FSDP needs as many passes on every rank, so dummy examples fill the rest."""
    micro_batches = trainer.split_micro_batches(network, groups, capacity, is_sharded=True)
    dummy_count = reduce_number(len(micro_batches), dist.ReduceOp.MAX) - len(micro_batches)
    return micro_batches + [[trainer.make_dummy_example()] for _ in range(dummy_count)]


def forward_batch(network: Any, batch: Groups, config: PPOConfig, device: str) -> list[Tensor]:
    """Collective. Return the outputs for each example, which are empty for another rank's."""
    micro_batches = split_micro_batches(network, batch, config.micro_batch_tokens)
    outputs = trainer.forward_without_grad(network, micro_batches)
    parts = map(trainer.split_by_example, micro_batches, outputs)
    by_example = {example: values for part in parts for example, values in part.items()}
    return [by_example.get(example, torch.zeros(0)) for example in itertools.chain(*batch)]


def get_max_magnitude(values: Tensor) -> float:
    return reduce_number(values.abs().max().item() if len(values) else 0.0, dist.ReduceOp.MAX)


def scale_advantages(values: Tensor, config: PPOConfig) -> Tensor:
    """Collective. This is `trainer.scale_advantages` of all ranks' `values` together."""
    if config.normalise in ("batch", "both"):
        values = values / 2.0 ** (math.frexp(get_max_magnitude(values))[1] - 1)
        count = reduce_number(len(values))
        deviations = values - reduce_number(values.sum().item()) / count
        std = math.sqrt(reduce_number(deviations.square().sum().item()) / max(1, count - 1))
        is_rounding_error = std <= 1e-6 * get_max_magnitude(values)
        values = torch.zeros_like(values) if is_rounding_error else deviations / std
    return values / max(1, get_max_magnitude(values) / 1e12)


class ShardedValueNormalizer(ValueNormalizer):
    def compute_moments(self, returns: Tensor) -> Tensor:
        sums = torch.stack([returns.double().pow(power).sum() for power in range(3)])
        dist.all_reduce(sums)
        return sums / sums[0]
